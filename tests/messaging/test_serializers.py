import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from amqpmgr import Message, Reject
from amqpmgr.messaging.serializers import SERIALIZERS, Decoding, encode

# PHP cannot tell an empty list from an empty dict.
values = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**63 - 1) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner, min_size=1),
    max_leaves=10,
)


@given(values, st.sampled_from(list(SERIALIZERS)))
def test_a_value_comes_back_as_it_went(value, name):
    assert Decoding(accept_pickle=True).decode(*encode(value, name)) == value


@given(st.binary(max_size=30), st.sampled_from(["json", "msgpack", "php"]))
def test_any_body_is_decoded_or_rejected(body, name):
    try:
        Decoding(name).decode(body, None)
    except Reject as error:
        assert f"not valid {name}" in str(error)  # noqa: PT017


def test_a_pickle_is_not_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    with pytest.raises(Reject, match="accept_pickle"):
        _ = Message(pickle.dumps(Trap()), content_type="application/x-python-serialize").data
    assert not (tmp_path / "ran").exists()


def test_a_php_object_becomes_a_dict():
    body = b'O:5:"Order":2:{s:2:"id";i:7;s:8:"\0*\0items";a:1:{i:0;s:2:"\xc3\xa9";}}'
    assert Decoding("php").decode(body, None) == {"id": 7, "items": ["é"]}
