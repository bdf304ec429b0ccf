import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

from support import column, config_of, model_of, train_here
from widthwise._src.model.documents import attend_within, document_mask


def test_packed_documents_score_and_learn_as_they_do_alone():
    model = model_of(config_of("model.kv_group=2", "parallel.activation_checkpointing=true"))
    tokens, targets = torch.randint(256, (2, 1, 32), generator=torch.Generator().manual_seed(0))
    tokens[0, [4, 5, 20]] = 256
    alone = [
        model(*part) for part in zip(tokens.split([5, 1, 15, 11], 1), targets.split([5, 1, 15, 11], 1), strict=True)
    ]
    expected = torch.autograd.grad(sum(scores.objective for scores in alone), list(model.parameters()))
    model.document_end = 256
    packed = model(tokens, targets)
    torch.testing.assert_close(packed.token_loss, torch.cat([scores.token_loss for scores in alone], dim=1))
    torch.testing.assert_close(
        torch.autograd.grad(packed.objective, list(model.parameters())), expected, atol=1e-4, rtol=1e-4
    )


@pytest.mark.compile
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_the_fused_kernels_mask_is_the_plain_one():
    torch.manual_seed(0)
    tokens, q, (k, v) = torch.randint(40, (2, 300)), torch.randn(2, 4, 300, 16), torch.randn(2, 2, 2, 300, 16)
    plain, fused = (attend_within(q, k, v, 0.2, document_mask(tokens, 0, fused)) for fused in (False, True))
    torch.testing.assert_close(fused, plain)


@pytest.mark.parametrize("length", [20, 128, 700, 1024])
@pytest.mark.parametrize("usual_document", [5, 150, 600])
def test_the_blocks_to_visit_are_those_that_pytorch_finds(length, usual_document):
    tokens = torch.randint(usual_document, (16, length), generator=torch.Generator().manual_seed(0))
    ours = document_mask(tokens, 0, fused=True)
    theirs = create_block_mask(ours.mask_mod, 16, None, length, length, "cpu")
    for a, b in zip(ours.as_tuple(), theirs.as_tuple(), strict=True):
        assert (a.dtype, a.stride()) == (b.dtype, b.stride()) and a.equal(b) if torch.is_tensor(b) else a == b


def test_the_setting_reaches_the_trainer(tmp_path, text):
    (lines := tmp_path / "lines.csv").write_text("text\n" + text.read_text())
    for source, differs in ((text, False), (lines, True)):
        runs = [tmp_path / f"{source.stem}-{mask}" for mask in (0, 1)]
        runs = [train_here(run, source, "train.steps=2", f"data.mask_documents={run.name[-1]}") for run in runs]
        first, second = (column(run.folder, "train/loss")[1] for run in runs)
        assert (abs(first - second) > 1e-4) == differs
