import re

from tests.children import ROOT


def test_the_guides_excerpts_are_from_the_example():
    guide = (ROOT / "docs" / "serving.md").read_text("utf-8").partition("## Reference")[0]
    example = "".join((ROOT / "examples" / "service.py").read_text("utf-8").split())
    excerpts = re.findall(r"```python notest\n(.*?)```", guide, re.DOTALL)
    assert excerpts
    for excerpt in excerpts:
        assert "".join(excerpt.split()) in example
