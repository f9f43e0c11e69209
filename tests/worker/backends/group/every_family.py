"""The comparisons of test_same_bits.py, over the registry. `make test-groups` runs it."""

import pytest

from tests.support.tiny_model import FAMILY_NAMES
from tests.worker.backends.group import test_same_bits as usual

groups, int16_groups = usual.groups, usual.int16_groups


@pytest.mark.parametrize("family", FAMILY_NAMES)
def test_float32(tmp_path, groups, family):
    usual.test_float32(tmp_path, groups, family)


@pytest.mark.parametrize("family", ["gemma4_text", "gpt2", "gpt_oss", usual.HYBRID])
def test_int16(tmp_path, int16_groups, family):
    usual.test_int16(tmp_path, int16_groups, family)


@pytest.mark.parametrize("family", ["gemma4_text", "gpt_oss", "llama", "olmo2"])
def test_gguf(tmp_path, int16_groups, family):
    usual.test_a_gguf_file_of_mixed_types(tmp_path, int16_groups, family)


@pytest.mark.parametrize("family", ["gemma4_text", usual.HYBRID])
def test_any_schedule(tmp_path, tiny, groups, family):
    usual.test_any_schedule_with_beams_grammars_routed_experts_and_a_draft_model(
        tmp_path, tiny, groups, family, 3
    )
