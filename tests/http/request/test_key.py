import pytest
from hypothesis import given
from hypothesis import strategies as st

from idempotency._http.request.headers import parse_key
from idempotency._http.response.problems import Refusal

keys = st.text(st.characters(min_codepoint=0x20, max_codepoint=0x7E), min_size=1, max_size=255)


def quoted(key):
    return ('"' + key.replace("\\", "\\\\").replace('"', '\\"') + '"').encode()


@given(keys)
def test_any_key_can_be_quoted(key):
    assert parse_key([quoted(key)]) == key


@given(keys.filter(lambda key: key == key.strip() and not key.startswith('"')), st.text(" \t", max_size=3))
def test_bare_and_quoted_are_one_key(key, space):
    assert parse_key([f"{space}{key}{space}".encode(), quoted(key)]) == key


@given(keys, keys)
def test_lines_that_disagree_are_refused(one, other):
    with pytest.raises(Refusal):
        parse_key([quoted(one + "x"), quoted(other + "y")])


@given(st.binary(max_size=300) | st.text('"\\a \n', max_size=8).map(str.encode))
def test_any_line_gives_a_printable_key_or_a_refusal(line):
    try:
        key = parse_key([line])
    except Refusal as refusal:
        assert refusal.code == "key_invalid"
    else:
        assert 1 <= len(key) <= 255 and key.isascii() and key.isprintable()


@pytest.mark.parametrize("line", [b'""', b'"a";p=1', b'"a", "a"', b'"a\\n"', b"a\n", b"a\tb", quoted("k" * 256)])
def test_malformed_keys(line):
    with pytest.raises(Refusal):
        parse_key([line])
