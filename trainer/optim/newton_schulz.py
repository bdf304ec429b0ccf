"""Orthogonalization by matrix products alone: the singular vectors stay, and every singular value goes to about 1."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

Coefficients = Sequence[tuple[float, float, float]]

# The Polar Express coefficients. A step takes each singular value s to a s + b s^3 + c s^5.
# Together they take [0.001, 1] to [0.84, 1.15].
POLAR_EXPRESS = (
    (8.156554524902461, -22.48329292557795, 15.878769915207462),
    (4.042929935166739, -2.808917465908714, 0.5000178451051316),
    (3.8916678022926607, -2.772484153217685, 0.5060648178503393),
    (3.285753657755655, -2.3681294933425376, 0.46449024233003106),
    (2.3465413258596377, -1.7097828382687081, 0.42323551169305323),
)
_MARGIN = 1.02  # so that rounding cannot lift a singular value over 1, where the iteration diverges
_SMALLEST_NORM = 1e-12


def orthogonalize(matrices: Tensor, coefficients: Coefficients = POLAR_EXPRESS) -> Tensor:
    """Return each matrix of a stack [count, rows, columns] orthogonalized, computing in the stack's own dtype."""
    # Dividing by the Frobenius norm brings every singular value under 1.
    norm_dtype = torch.promote_types(matrices.dtype, torch.float32)
    norms = torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True, dtype=norm_dtype)  # [count, 1, 1]
    # A norm that overflowed must show in the result, and not turn it into zeros.
    norms = norms.nan_to_num(nan=math.nan, posinf=math.nan).clamp(min=_SMALLEST_NORM)
    x = matrices / (_MARGIN * norms).to(matrices.dtype)

    is_tall = x.shape[1] > x.shape[2]
    for a, b, c in coefficients:
        gram = x.mT @ x if is_tall else x @ x.mT  # on the short side, which is cheaper
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)  # b gram + c gram^2
        # a x, plus x times that polynomial
        x = torch.baddbmm(x, x, polynomial, beta=a) if is_tall else torch.baddbmm(x, polynomial, x, beta=a)
    return x


def with_even_neurons(x: Tensor) -> Tensor:
    """Scale a stack of orthogonalized matrices, in place, so that each row, or each column of a wide one, has one norm.

    Orthogonalizing evens out only the short side, so some of an MLP's neurons would get far larger updates than others.
    This is NorMuon with each step's own norms in place of a running mean, so it needs no state. The Frobenius norm
    stays as it is. Were it set to an orthogonal matrix's, an update of low rank would grow with the width.
    """
    _, rows, columns = x.shape
    norm_dtype = torch.promote_types(x.dtype, torch.float32)
    norms = torch.linalg.vector_norm(x, dim=2 if rows >= columns else 1, keepdim=True, dtype=norm_dtype)
    wanted = norms.square().mean(dim=(1, 2), keepdim=True).sqrt()
    return x.mul_(wanted / norms.clamp(min=_SMALLEST_NORM))
