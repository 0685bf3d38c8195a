import pytest
from support.volumes import Volume

from ckptfs.errors import Fenced, Held, Unreachable
from ckptfs.repository.lease import current_holder
from ckptfs_lifecycle.session.writer_session import SessionState, WriterSession


def test_a_session_claims_another_resumes_and_a_release_frees_the_volume(tmp_path, primary):
    with Volume(tmp_path / "a", primary).store() as store, Volume(tmp_path / "b", primary).store() as other:
        session, beside, rival = WriterSession(store), WriterSession(store), WriterSession(other)
        with pytest.raises(Unreachable):
            beside.lease()
        session.claim(print, create=True)
        assert beside.lease().epoch == session.lease().epoch == 1
        assert session.state is beside.state is SessionState.WRITER
        with pytest.raises(Held):
            rival.claim(print)
        assert rival.state is SessionState.READER
        session.release()
        assert session.state is SessionState.RELEASED
        rival.claim(print)
        assert rival.lease().epoch == 2


def test_fencing_one_session_fences_every_session_of_the_store(tmp_path, primary):
    with Volume(tmp_path / "a", primary).store() as store:
        session, beside = WriterSession(store), WriterSession(store)
        session.claim(print, create=True)
        remote = beside.lease().repository
        session.fence(Fenced("It was taken over."))
        with pytest.raises(Fenced, match="taken over"):
            beside.lease()
        beside.release()
        assert session.state is beside.state is SessionState.FENCED
        assert not current_holder(remote).released


def test_a_renewal_that_the_release_overtakes_does_not_undo_it(tmp_path, primary, monkeypatch):
    def overtaken():
        monkeypatch.undo()
        session.release()

    with Volume(tmp_path / "a", primary).store() as store:
        (session := WriterSession(store)).claim(print, create=True)
        monkeypatch.setattr(lease := session.lease(), "check", overtaken)
        lease.renew()
        assert current_holder(lease.repository).released
