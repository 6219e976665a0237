"""Every filter that looks at one document alone, in order."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from vaultgemma.data.filters import contamination, quality, unsafe, words
from vaultgemma.data.filters.personal.redactor import Redactor
from vaultgemma.data.filters.settings import FilterConfig


@dataclass(frozen=True, kw_only=True)
class Verdict:
    text: str  # Redacted. Empty if the document is dropped.
    dropped: str | None = None
    redactions: dict[str, int] = field(default_factory=dict)


class Filters:
    """The filters that `config` switches on. A document that holds an item of one of the `benchmarks` is dropped."""

    def __init__(self, config: FilterConfig, benchmarks: Sequence[Path] = ()) -> None:
        self._config = config
        self._for_decoded = replace(config, empty=False, quality=False, repetition=False)
        self._unsafe_words = None if config.unsafe_words is None else unsafe.WordList(config.unsafe_words)
        self._classifier = None if config.classifier is None else unsafe.Classifier(config.classifier)
        self._benchmarks = contamination.Index(contamination.read_items(benchmarks), config) if benchmarks else None
        self._redactor = Redactor(config)

    def apply(self, text: str) -> Verdict:
        """Depends on this text and the settings alone, so that no unit can change what another contributes."""
        if reason := self._reason_to_drop(text, self._config):
            return Verdict(text="", dropped=reason)
        text, redactions = self._redactor.redact(text)
        if self._is_classified(text):
            return Verdict(text="", dropped="classifier")
        return Verdict(text=text, redactions=redactions)

    def apply_to_parts(self, parts: list[str]) -> tuple[Verdict, list[str]]:
        """The verdict on a conversation's messages together, and each of them redacted."""
        if reason := self._reason_to_drop("\n".join(parts), self._config):
            return Verdict(text="", dropped=reason), []
        parts, redactions = self._redactor.redact_parts(parts)
        if self._is_classified(text := "\n".join(parts)):
            return Verdict(text="", dropped="classifier"), []
        return Verdict(text=text, redactions=redactions), parts

    def judge_decoded(self, text: str) -> str | None:
        """The reason to drop the ids that spell this text, from the rules that `needing_text` does not list."""
        if reason := self._reason_to_drop(text, self._for_decoded):
            return reason
        return "classifier" if self._is_classified(text) else None

    def redact(self, text: str) -> str:
        return self._redactor.redact(text)[0]

    def _is_classified(self, text: str) -> bool:
        return self._classifier is not None and self._classifier.score(text) >= self._config.classifier_threshold

    def _reason_to_drop(self, text: str, config: FilterConfig) -> str | None:
        if config.empty and not text.strip():
            return "empty"
        if config.min_characters is not None and len(text) < config.min_characters:
            return "too_short"
        if config.max_characters is not None and len(text) > config.max_characters:
            return "too_long"
        if config.quality and (reason := quality.flaw(text, config)):
            return reason
        if config.repetition or self._benchmarks:
            hashes = words.hashes(words.fold(text))
            if config.repetition and (reason := quality.repetition(text, hashes, config)):
                return reason
            if self._benchmarks and self._benchmarks.found_in(text, hashes):
                return "benchmark"
        if self._unsafe_words and self._unsafe_words.matches(text) >= config.unsafe_matches:
            return "unsafe_words"
        return None
