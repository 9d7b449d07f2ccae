"""Values that are near enough to real ones to get past the first check."""

from hypothesis import strategies as st

TEXTS = st.sampled_from(
    ["", " ", "all", "w", "w:0", "auto", "1", "-1", "²", "a\0b", "a\nb", "é" * 200, "{x}", "%s"]
) | st.text(max_size=5)
NUMBERS = st.sampled_from([-1, 0, 1, 2, 0.5, -0.5, 1e308, 2**31, 2**63, 10**400])
SCALARS = st.none() | st.booleans() | NUMBERS | TEXTS | st.just("\ud800")
JSON = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3),
    max_leaves=5,
)
