import json
import sys
from urllib.parse import quote, quote_plus

import pytest
from hypothesis import given
from hypothesis import strategies as st

from idempotency._http.request.fingerprint import MAX_DEPTH, fingerprint, large_body, small_body

JSON, FORM, MULTIPART = b"application/json", b"application/x-www-form-urlencoded", b"multipart/form-data; boundary=b"

text = st.text(max_size=5) | st.text(':"\\[]{}u003a', max_size=8)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | text,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(text, inner, max_size=4),
    max_leaves=12,
)
fields = st.lists(st.tuples(st.sampled_from(["a", "b", "c d", "é"]), st.text("ab&=+% \r\n-", max_size=5)), max_size=5)


def shuffled(value, random):
    if isinstance(value, dict):
        return {name: shuffled(value[name], random) for name in random.sample(list(value), len(value))}
    return [shuffled(item, random) for item in value] if isinstance(value, list) else value


def by_name(pairs):
    return sorted(pairs, key=lambda pair: pair[0])


def form(pairs, escape=quote_plus):
    return "&".join(f"{escape(name)}={escape(value)}" for name, value in pairs).encode()


def multipart(pairs, boundary, header="Content-Disposition: "):
    parts = [f'--{boundary}\r\n{header}form-data; name="{name}"\r\n\r\n{value}\r\n' for name, value in pairs]
    return f'Multipart/Form-Data; Boundary="{boundary}"'.encode(), ("".join(parts) + f"--{boundary}--\r\n").encode()


@given(values, st.randoms(), st.sampled_from([None, 2, "\t"]))
def test_json_with_other_order_spacing_and_escapes_is_equal(value, random, indent):
    one = json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode()
    other = json.dumps(shuffled(value, random), indent=indent).encode()
    assert small_body(JSON, one) == small_body(b"Application/vnd.api+JSON ; charset=utf-8", other)


@given(values, values)
def test_json_is_equal_only_if_its_values_are(one, other):
    same = json.dumps(one, sort_keys=True) == json.dumps(other, sort_keys=True)
    assert (small_body(JSON, json.dumps(one).encode()) == small_body(JSON, json.dumps(other).encode())) == same


@given(st.integers(0, 6000), st.sampled_from([b"1%b%d", b"1.%b%d", b"-1%b%de5", b"1e1%b%d"]))
def test_numbers_that_differ_in_their_last_digit_differ(zeros, shape):
    assert small_body(JSON, shape % (b"0" * zeros, 1)) != small_body(JSON, shape % (b"0" * zeros, 2))


@pytest.mark.parametrize(
    ("one", "other", "same"),
    [
        (b'{"a":1,"a":2}', b'{"a":2}', False),
        (b'{"a":1,"a":2}', b'{"a":3,"\\u0061":2}', False),
        (b'{"a":1,"a":"\\u003a"}', b'{"a":":"}', False),
        (b'["\\u003A"]', b'[":"]', True),
        (b'["\\\\u003a"]', b'[ "\\\\u003a" ]', True),
        (b'["\\ud800"]', b'["\\ud801"]', False),
        (b"{broken", b"{ broken", False),
        (b"[" * MAX_DEPTH + b'"[["' + b"]" * MAX_DEPTH, b"[ " * MAX_DEPTH + b'"[["' + b"]" * MAX_DEPTH, True),
        (b"[" * 101 + b"]" * 101, b"[ " * 101 + b"]" * 101, False),
    ],
)
def test_json_edges(one, other, same):
    assert (small_body(JSON, one) == small_body(JSON, other)) == same


def test_deep_json_does_not_depend_on_the_stack():
    def beneath(frames):
        return beneath(frames - 1) if frames else small_body(JSON, b"[ " * 500 + b"]" * 500)

    assert beneath(0) == beneath(600)


@given(fields, fields)
def test_fields_are_equal_only_if_each_name_has_the_same_values_in_order(one, other):
    for pairs in (other, by_name(one), one[::-1]):
        same = by_name(one) == by_name(pairs)
        assert (small_body(FORM, form(one)) == small_body(FORM, form(pairs, quote))) == same
        assert (fingerprint("POST", "/", form(one), b"") == fingerprint("POST", "/", form(pairs, quote), b"")) == same
        if one and pairs:
            respelled = multipart(pairs, "other one", "content-disposition:")
            assert (small_body(*multipart(one, "boundary")) == small_body(*respelled)) == same


@given(fields, st.integers(1, 40))
def test_multipart_does_not_depend_on_how_it_arrives(pairs, size):
    content_type, body = multipart(pairs, "xyz")
    chunks = [body[start : start + size] for start in range(0, len(body), size)]
    assert large_body(content_type, chunks) == small_body(content_type, body)


pieces = st.sampled_from([b"--b", b"\r\n", b"--", b'"', b"[", b"]", b"{", b"\\", b":", b"%", b"&", b"\xff", b"a"])


@given(st.sampled_from([JSON, FORM, MULTIPART, b"multipart/", b""]), st.lists(pieces).map(b"".join) | st.binary())
def test_no_body_raises_and_an_added_byte_always_shows(content_type, body):
    assert small_body(content_type, body) != small_body(content_type, body + b"\0")


@given(
    st.sampled_from([JSON, FORM, MULTIPART]),
    st.lists(pieces, min_size=1, max_size=4).map(b"".join) | st.sampled_from([b"[],", b"--b\r\nh:1\r\n\r\n\r\n"]),
)
def test_work_grows_linearly(content_type, unit):
    def steps(repeats):
        calls = []
        sys.setprofile(lambda *event: calls.append(1))
        try:
            small_body(content_type, unit * repeats)
        finally:
            sys.setprofile(None)
        return len(calls)

    assert steps(800) <= 4 * steps(200) + 100
