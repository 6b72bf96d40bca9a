"""Calls that mypy must refuse. It reports an `ignore` that silences nothing."""

from torch import Tensor, nn

import gramtorch

model = nn.Identity()
whole: Tensor = gramtorch.gram(model, [], precond="adam")
parts: dict[str, Tensor] = gramtorch.gram(model, [], by="layer")
gramtorch.gram(model, [], precnd="adam")  # type: ignore[call-overload]
gramtorch.gram(model, [], reduction="max")  # type: ignore[call-overload]
gramtorch.top_k(model, [], [], 1, by="layer")  # type: ignore[call-arg]
gramtorch.fit_preconditioner(model, [], "adam", cosine=True)  # type: ignore[call-arg]
gramtorch.predict(model, [], [[0]], optimizer="sgd", lr=0.1, steps=1, store="a")  # type: ignore[call-overload]
