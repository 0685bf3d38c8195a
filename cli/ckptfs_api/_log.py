"""Where the API's notices go. A command would print them to standard error."""

import logging

from ckptfs.text.escaping import escaped


def tell(message: str) -> None:
    logging.getLogger("ckptfs").warning("%s", escaped(message))
