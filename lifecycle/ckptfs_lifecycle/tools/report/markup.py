"""Markup is built as a tree and serialised by the standard library, so no text can become a tag."""

from xml.etree.ElementTree import Element, tostring

Child = Element | str | None


def tag(name: str, /, *children: Child, **attributes: object) -> Element:
    """`name` may end in classes, as in `div.tile.bad`. An underscore in an attribute is a hyphen."""
    name, *classes = name.split(".")
    element = Element(name, {"class": " ".join(classes)} if classes else {})
    for key, value in attributes.items():
        element.set(key.replace("_", "-"), f"{value:.1f}" if isinstance(value, float) else str(value))
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif child and len(element):
            element[-1].tail = (element[-1].tail or "") + child
        elif child:
            element.text = (element.text or "") + child
    return element


def document(root: Element) -> bytes:
    return b"<!DOCTYPE html>\n" + tostring(root, "unicode", method="html").encode(errors="backslashreplace")
