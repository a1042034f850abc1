import pytest

from tercet_gateway.tenants.keys import read_keys


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("comment", ["#old", "# old", "  #old", "#"])
def test_a_comment_is_no_key(tmp_path, encoding, comment):
    (tmp_path / "team").write_text(f"{comment}\r\nnew#1\r\n", encoding)
    keys = read_keys(tmp_path)
    assert [keys.tenant(key) for key in ("old", comment.strip(), "new#1")] == [None, None, "team"]
