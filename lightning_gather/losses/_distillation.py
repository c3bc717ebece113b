"""A student's softmax over the batch, taught by a frozen model's."""

from torch import Tensor
from torch.distributed import ProcessGroup

from lightning_gather._similarity import Impl
from lightning_gather.losses._engine import (
    Block,
    GlobalBatch,
    LossInputs,
    Outcome,
    Source,
    compiled_whole,
    distilled_softmax,
    evaluate,
)
from lightning_gather.losses._inputs import check_same_rows, checked_pairs


@compiled_whole("a", "b")
def distillation_loss(
    a: Tensor,
    b: Tensor,
    logit_scale: float | Tensor,
    teacher_a: Tensor,
    teacher_b: Tensor,
    teacher_logit_scale: float | Tensor,
    *,
    both_directions: bool = True,
    normalize: bool = True,
    group: ProcessGroup | None = None,
    impl: Impl = "auto",
) -> Tensor:
    """The mean cross-entropy of the student's softmax against the teacher's, over all ranks' pairs.

    The other arguments, the result and the gradient rule are those of ``clip_loss``. Every rank
    must call this.

    Args:
        a, b: The student's ``(n, d)`` embeddings.
        teacher_a, teacher_b: The teacher's of the same rows, of any width. They get no gradient.
        teacher_logit_scale: 1 / the teacher's temperature. It gets no gradient either.
        both_directions: Take the mean of ``a`` over all ``b`` and the reverse, or the first alone.

    Examples:
        >>> import torch
        >>> student, teacher = torch.eye(4), torch.eye(4, 6)
        >>> distillation_loss(student, student, 2.0, teacher, teacher, 100.0)
        tensor(0.3408)
    """

    def describe() -> LossInputs:
        own = checked_pairs(a=a, b=b)
        taught = checked_pairs(teacher_a=teacher_a, teacher_b=teacher_b)
        check_same_rows(a=own[0], teacher_a=taught[0])
        sources = {
            "a": Source(own[0]),
            "b": Source(own[1], is_gathered=True),
            "teacher_a": Source(taught[0], is_frozen=True),
            "teacher_b": Source(taught[1], is_gathered=True, is_frozen=True),
        }
        fixed = teacher_logit_scale
        fixed = fixed.detach() if isinstance(fixed, Tensor) else fixed
        numbers = {"logit_scale": logit_scale, "teacher_logit_scale": fixed}
        pairs = ("a", "b"), ("teacher_a", "teacher_b")
        return LossInputs(sources, numbers, normalize, pairs, normalize_frozen=normalize)

    def score(batch: GlobalBatch) -> Outcome:
        teacher = Block("teacher_a", "teacher_b", row_softmax=1, scale="teacher_logit_scale")
        student = Block("a", "b")
        if both_directions:
            student, teacher = (
                student._replace(column_softmax=2),
                teacher._replace(column_softmax=3),
            )
        return distilled_softmax(batch, student._replace(teacher=teacher))

    agreed = {"both_directions": bool(both_directions), "normalize": bool(normalize)}
    return evaluate("distillation_loss", describe, score, impl, group, (), **agreed)
