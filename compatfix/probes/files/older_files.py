"""Load a BigBirdPegasus decoder whose files, as transformers 4 wrote them, leave out its tied head."""

from __future__ import annotations

import transformers

from compatfix.probes import Finding
from compatfix.probes.kit import data, folders, models


def probe() -> Finding:
    sizes = {"d_model": 16, "decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 8}
    config = transformers.BigBirdPegasusConfig(vocab_size=data.WORDS, max_position_embeddings=8, **sizes)
    model = models.build("BigBirdPegasusForCausalLM", config)
    saved = {name: one for name, one in model.state_dict().items() if name != "lm_head.weight"}
    loaded = type(model).from_pretrained(folders.written(saved, config.to_dict()))
    is_tied = loaded.lm_head.weight.equal(model.get_input_embeddings().weight)
    return Finding(not is_tied, "the head is the embeddings" if is_tied else "the head is random")
