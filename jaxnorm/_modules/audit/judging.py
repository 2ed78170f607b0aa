"""From the layers that were seen to the rows of a report."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxnorm._core.trees import split_arrays
from jaxnorm._modules.audit.probing import Function, compare
from jaxnorm._modules.audit.reading import NotANorm
from jaxnorm._modules.audit.recognition import NearlyANorm, describe, recognize
from jaxnorm._modules.audit.report import Audit, Row, Status
from jaxnorm._modules.audit.sites import Call, Finding, Site, Survey, is_named_norm
from jaxnorm._modules.patching import Adapters, merge_adapters


class Verdict(NamedTuple):
    status: Status
    reason: str
    error: float | None = None
    differs: bool = False
    is_like_a_norm: bool = True


def _function(call: Call, adapters: Adapters | None) -> Function:
    alone, (_, rebuild) = call.alone(adapters), split_arrays(call.types)

    def function(variables: list[Any], arguments: list[Any]) -> Any:
        return alone(*rebuild([*variables, *arguments]))

    names = call.axis_name if isinstance(call.axis_name, list | tuple) else [call.axis_name]
    mapped: Function = function
    for name in filter(None, names):  # as the only shard
        mapped = jax.vmap(mapped, None, axis_name=name, axis_size=1)
    return mapped


class _Judge:
    def __init__(self, adapters: Adapters) -> None:
        self._adapters = adapters
        self._differences: dict[Any, Any] = {}  # by what is computed, so that twins are run once

    def verdict(self, site: Site) -> Verdict:
        if site.finding and not site.finding.is_replaced:
            return Verdict(*site.finding[:2])
        if not site.calls:
            status = site.finding.status if site.finding else "kept"
            reason = "this call does not reach it, so it was not checked"
            return Verdict(status, reason, is_like_a_norm=False)
        verdicts = [self._verdict_on_call(site, call) for call in site.calls]
        return max(verdicts, key=lambda v: (v.differs, v.status == "kept", v.error or 0))

    def _verdict_on_call(self, site: Site, call: Call) -> Verdict:
        finding, adapters = site.finding, self._adapters
        if finding is None:
            if site.has_children:
                return Verdict("kept", "it holds other layers", is_like_a_norm=False)
            try:
                finding = Finding("recognized", str(recognize(call.alone(None), *call.types)))
            except NotANorm as refusal:
                return Verdict(
                    "kept", str(refusal), is_like_a_norm=isinstance(refusal, NearlyANorm)
                )
            adapters = merge_adapters(adapters, ((site.type, site.recognizer),))
        status = finding.status
        try:
            error, fault = self._difference(call, adapters)
        except Exception as failure:  # the code of a layer or an adapter, which may raise anything
            reason = f"it could not be run alone ({describe(failure)})"
            is_flaxs = status == "patched"
            return Verdict(status, reason, None if is_flaxs else math.inf, differs=not is_flaxs)
        return Verdict(status, fault or finding.reason, error, differs=fault is not None)

    def _difference(self, call: Call, adapters: Adapters) -> Any:
        functions = _function(call, None), _function(call, adapters)
        types = split_arrays(call.types[0])[0], split_arrays(call.types[1:])[0]
        jaxprs = [jax.make_jaxpr(function)(*types) for function in functions]
        key = tuple((str(j), *(np.asarray(c).tobytes() for c in j.consts)) for j in jaxprs)
        if key not in self._differences:
            self._differences[key] = compare(*functions, *types)
        return self._differences[key]


def report(survey: Survey) -> Audit:
    judge, sites = _Judge(survey.adapters), survey.sites
    verdicts = {path: judge.verdict(site) for path, site in sites.items()}
    recognized = [(sites[p].type, v) for p, v in verdicts.items() if v.status == "recognized"]
    # An adapter serves a whole class, so one instance in doubt keeps them all.
    doubts = {cls: verdict.reason for cls, verdict in recognized if verdict.differs}
    adapters, rows, ok = dict(survey.adapters), [], True
    for path, site in sites.items():
        verdict = verdicts[path]
        if verdict.status == "recognized":
            if doubt := next((doubts[c] for c in doubts if issubclass(c, site.type)), None):
                verdict = Verdict("kept", f"it looks like a norm, but {doubt}")
            else:
                adapters[site.type] = site.recognizer
        if site.finding or is_named_norm(site.type) or verdict.is_like_a_norm:
            rows.append(Row("/".join(map(str, path)), site.type, *verdict[:3]))
        ok &= not verdict.differs
    return Audit(tuple(rows), adapters, ok)
