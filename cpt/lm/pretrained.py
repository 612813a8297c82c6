"""A model on the hub or in a folder: its config, its tokenizer and its weights, each loaded when needed."""

import copy
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
import xxhash
from safetensors import SafetensorError

from cpt.data.files import file_digest
from cpt.errors import UserError, first_line, require
from cpt.keyed import make_key
from cpt.lm.lora import Lora, merged
from cpt.lm.tokenizer import TextTokenizer

DROPOUT_SETTING = re.compile(r"dropout|pdrop|layerdrop|drop_path|jitter")
FINGERPRINT_SAMPLES = 256
CONTEXT_SETTINGS = ("max_position_embeddings", "max_seq_len", "max_target_positions")


@dataclass
class Pretrained:
    name: str
    revision: str | None = None
    trust_remote_code: bool = False
    allow_pickle: bool = False
    dropout: bool = False
    lora: Lora | None = None
    from_scratch: bool = False
    seed: int = 0  # of any random weights

    def sibling(self, name: str) -> "Pretrained":
        """A trained model of the same family, such as an export."""
        return replace(self, name=name, revision=None, lora=None, from_scratch=False)

    @cached_property
    def config(self) -> Any:
        path = Path(self.name)
        if path.is_absolute() or path.exists() or self.name.startswith(".") or self.name.count("/") > 1:
            require(path.exists(), f"`model.name`: there is no folder {self.name}.")
            require((path / "config.json").is_file(), f"`model.name`: {self.name} has no config.json in it.")
        with self._blamed("isn't a folder or a model that can be reached on the hub"):
            config = transformers.AutoConfig.from_pretrained(self.name, **self._options)
        known = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        require(
            (known and not config.is_encoder_decoder)
            or "AutoModelForCausalLM" in getattr(config, "auto_map", {}),
            f"`model.name`: {self.name} is a {config.model_type} model, not a causal language model.",
        )
        require(
            not getattr(config, "quantization_config", None),
            f"`model.name`: {self.name} is quantized. Train the model that it was made from.",
        )
        return config

    @cached_property
    def tokenizer(self) -> TextTokenizer:
        config = self.config
        with self._blamed("has no tokenizer that can be loaded"):
            loaded = transformers.AutoTokenizer.from_pretrained(self.name, config=config, **self._options)
        tokenizer, rows = TextTokenizer(loaded), config.get_text_config().vocab_size
        require(
            tokenizer.size <= rows,
            f"`model.name`: {self.name} has {tokenizer.size:,} tokens but {rows:,} rows in its embedding. "
            "Call `resize_token_embeddings` on it, and save it again.",
        )
        return tokenizer

    @property
    def context(self) -> int | None:
        limits = (getattr(self.config.get_text_config(), key, None) for key in CONTEXT_SETTINGS)
        return next((limit for limit in limits if limit and limit > 0), None)

    @property
    def commit(self) -> str | None:
        """Of a model on the hub."""
        return None if Path(self.name).is_dir() else getattr(self.config, "_commit_hash", None)

    @property
    def fingerprint(self) -> str:
        """Tells one model from another under the same name, without reading all of its weights."""
        if not Path(self.name).is_dir():
            return self.commit or self.name
        digest = xxhash.xxh3_128()
        if self.from_scratch:
            return file_digest(Path(self.name, "config.json")).hex()
        for path in sorted(Path(self.name).glob("*.safetensors")) or sorted(Path(self.name).glob("*.bin")):
            with path.open("rb") as stream:
                for offset in range(0, size := path.stat().st_size, size // FINGERPRINT_SAMPLES + 1):
                    stream.seek(offset)
                    digest.update(stream.read(4096))
        return digest.hexdigest()

    def load(self, dtype: torch.dtype | str = torch.float32) -> Any:
        """Float32 by default: with the checkpoint's 16 bits as master weights, updates would round to 0."""
        with torch.random.fork_rng(devices=()):
            torch.default_generator.manual_seed(make_key(self.seed, "weights"))
            return self._adapted(self._build() if self.from_scratch else self._read(dtype))

    def _read(self, dtype: torch.dtype | str) -> Any:
        # It would open a pull request on the hub.
        os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
        named_file = getattr(self.config, "transformers_weights", None) or ""
        with self._blamed("has no weights that can be loaded"):
            if named_file.endswith(".bin") and not self.allow_pickle:
                raise OSError("its config names no safetensors")
            loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
                self.name,
                dtype=dtype,
                use_safetensors=None if self.allow_pickle else True,
                output_loading_info=True,
                **self._model_options(),
                **self._options,
            )
        model, report = loaded
        missing = sorted(report["missing_keys"])
        require(
            not missing,
            f"`model.name`: {self.name} lacks {len(missing)} of its weights, such as {''.join(missing[:1])}.",
        )
        return model

    def build_empty(self) -> Any:
        """The model with its parameters on the meta device."""
        from accelerate import init_empty_weights

        with init_empty_weights(include_buffers=False):
            model = self._adapted(self._build())
        model.tie_weights()
        return model

    def _build(self) -> Any:
        options = self._model_options() | {
            "dtype": torch.float32,
            "trust_remote_code": self.trust_remote_code,
        }
        return transformers.AutoModelForCausalLM.from_config(options.pop("config"), **options)

    def _adapted(self, model: Any) -> Any:
        if self.lora is not None:
            self.lora.add_to(model)
        return model

    def export(self, model: Any, weights: dict[str, Any] | None, folder: Path) -> None:
        """Writes a folder that plain transformers loads, with the dropout that the model came with."""
        if self.lora is not None:
            weights = merged(model, weights or model.state_dict())
        # Transformers loads generation settings that it then refuses to save, so they are written apart.
        generation, model.generation_config = model.generation_config, transformers.GenerationConfig()
        with _quiet():
            try:
                model.save_pretrained(folder, state_dict=weights)
            finally:
                model.generation_config = generation
            generation.to_json_file(folder / "generation_config.json")
            config = copy.deepcopy(model.config)
            vars(config.get_text_config()).update(self._dropouts)
            config.architectures = [type(model).__name__.removeprefix("FSDP")]
            config.save_pretrained(folder)
            self.tokenizer.pretrained.save_pretrained(folder)

    def _model_options(self) -> dict[str, Any]:
        config = copy.deepcopy(self.config)
        text_config = config.get_text_config()
        if not self.dropout:
            vars(text_config).update(dict.fromkeys(self._dropouts, 0.0))
        # PyTorch's attention kernel has no soft cap, and transformers would drop it without a word.
        capped = getattr(text_config, "attn_logit_softcapping", None) is not None
        return {"config": config, **({"attn_implementation": "eager"} if capped else {})}

    @property
    def _dropouts(self) -> dict[str, float]:
        settings = vars(self.config.get_text_config()).items()
        return {key: value for key, value in settings if DROPOUT_SETTING.search(key) and type(value) is float}

    @property
    def _options(self) -> dict[str, Any]:
        return {"revision": self.revision, "trust_remote_code": self.trust_remote_code}

    @contextmanager
    def _blamed(self, fault: str) -> Iterator[None]:
        try:
            with _quiet():
                yield
        except (OSError, ValueError, RuntimeError, ImportError, SafetensorError) as error:
            cause = f"{fault} ({first_line(error)[:200]})"
            if "trust_remote_code" in str(error):
                cause = "needs code of its own. If you trust it, set `model.trust_remote_code`"
            elif isinstance(error, OSError) and "safetensors" in str(error) and not self.allow_pickle:
                cause = "has no safetensors weights. If it has pickled ones, set `model.allow_pickle`"
            raise UserError(f"`model.name`: {self.name} {cause}.") from error


@contextmanager
def _quiet() -> Iterator[None]:
    """Holds back transformers' reports and bars for loading and saving. Faults become errors instead."""
    logging = transformers.logging
    verbosity, hook = logging.get_verbosity(), logging.set_tqdm_hook(_no_bar)
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(hook)


def _no_bar(make: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return make(*args, **{**kwargs, "disable": True})
