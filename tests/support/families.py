"""Tiny random models of every family's real classes, with tokenizers and chat templates made here."""

import json

import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from benchmarks.random_model import save_random_model

_CORPUS = ["user\n\n\nmodel\n\nwhat colour is the square? the square is red, green or blue. USER: ASSISTANT:"] * 2
_PARTS = "{% for part in turn.content %}{{ part.text if part.type == 'text' else 'IMAGE' }}{% endfor %}"
_CHATML = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\nCONTENT<|im_end|>\n{% endfor %}"
    "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)
_QWEN_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>"]
_SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
_TEXT = _SIZES | {"num_key_value_heads": 2, "vocab_size": 400, "max_position_embeddings": 2048, "pad_token_id": 0}
_TILES = _SIZES | {"hidden_size": 16, "num_attention_heads": 2, "image_size": 16, "patch_size": 4}
_SQUARE = {"height": 16, "width": 16}
_WHISPER = {"num_mel_bins": 8, "d_model": 16, "max_source_positions": 50}
_WHISPER |= {"encoder_layers": 2, "encoder_attention_heads": 2, "encoder_ffn_dim": 24}


def _tokenizer(special, like_llama=False, **names):
    """Byte-level, or as Llama 2's: with a space before the text's first word, and a start token of its own."""
    backend, alphabet = Tokenizer(models.BPE()), pre_tokenizers.ByteLevel.alphabet()
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(False, use_regex=False), decoders.ByteLevel()
    if like_llama:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        backend.decoder, alphabet = decoders.Metaspace(), [*map(chr, range(10, 127)), "é", "漢"]
        backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    size = len(special) + len(alphabet) + 12
    options = {"special_tokens": special, "initial_alphabet": alphabet, "show_progress": False}
    backend.train_from_iterator(_CORPUS, trainers.BpeTrainer(vocab_size=size, **options))
    stock = {key: names.pop(key) for key in ("bos_token", "eos_token") if key in names}
    return hf.TokenizersBackend(tokenizer_object=backend, pad_token=special[0], extra_special_tokens=names, **stock)


def _save(folder, config, processor, auto=hf.AutoModelForImageTextToText):
    """Weights are large enough for attention to matter, and no gate or norm is at a value that hides a path."""
    torch.manual_seed(0)
    model = auto.from_config(config)
    for name, weight in model.named_parameters():
        is_scale = weight.ndim == 1 and not any(word in name for word in ("bias", "newline", "embedding", "alpha"))
        noise = torch.randn_like(weight)
        weight.data = weight.data + 0.1 * noise if is_scale else noise * min(0.5, 1.2 / weight[0].numel() ** 0.5)
        if config.model_type == "gemma4" and "q_norm" in name:  # It has no other scale on its attention.
            weight.data /= len(weight) ** 0.5
    model.save_pretrained(folder)
    processor.save_pretrained(folder)


def _qwen(kind, vision, rope, processor_class, video_class):
    def save(folder):
        tokenizer = _tokenizer([*_QWEN_TOKENS, "<|video_pad|>"], eos_token="<|im_end|>")
        images = hf.Qwen2VLImageProcessor(patch_size=4, size={"shortest_edge": 256, "longest_edge": 1700})
        template = _CHATML.replace("CONTENT", _PARTS.replace("IMAGE", "<|vision_start|><|image_pad|><|vision_end|>"))
        processor = getattr(hf, processor_class)(images, tokenizer, getattr(hf, video_class)(), chat_template=template)
        angles = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1], **rope}
        text = _TEXT | {
            "num_hidden_layers": 3,
            "head_dim": 8,
            "rope_parameters": angles,
            "bos_token_id": 0,
            "eos_token_id": 2,
        }
        ids = {"vision_start_token_id": 3, "vision_end_token_id": 4, "image_token_id": 5, "video_token_id": 6}
        tower = {"depth": 2, "num_heads": 2, "patch_size": 4, **vision}
        _save(folder, hf.AutoConfig.for_model(kind, text_config=text, vision_config=tower, **ids), processor)

    return save


def _gemma3(folder):
    names = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    special = ["<pad>", "<bos>", "<eos>", "<start_of_turn>", "<end_of_turn>", *names.values()]
    tokenizer = _tokenizer(special, bos_token="<bos>", eos_token="<eos>", **names)
    template = "<bos>" + _CHATML.replace("<|im_start|>", "<start_of_turn>").replace("<|im_end|>", "<end_of_turn>")
    template = template.replace("CONTENT", _PARTS.replace("IMAGE", "<start_of_image>"))
    processor = hf.Gemma3Processor(hf.Gemma3ImageProcessor(size=_SQUARE), tokenizer, template, image_seq_length=16)
    # The window is shorter than a picture's block.
    text = _TEXT | {"head_dim": 8, "sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
    text["query_pre_attn_scalar"] = 6
    ids = {"boi_token_index": 5, "eoi_token_index": 6, "image_token_index": 7}
    vision = _TILES | {"vision_use_head": False}
    _save(folder, hf.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=16, **ids), processor)


def _omni(folder):
    """As published: the Thinker's settings and weights inside those of the model that also speaks."""
    names = {"vision_bos_token": "<|vision_bos|>", "vision_eos_token": "<|vision_eos|>", "image_token": "<|IMAGE|>"}
    names |= {"video_token": "<|VIDEO|>", "audio_token": "<|AUDIO|>"}
    names |= {"audio_bos_token": "<|audio_bos|>", "audio_eos_token": "<|audio_eos|>"}
    tokenizer = _tokenizer([*_QWEN_TOKENS[:3], *names.values()], eos_token="<|im_end|>", **names)
    parts = _with_audio("<|vision_bos|><|IMAGE|><|vision_eos|>", "<|audio_bos|><|AUDIO|><|audio_eos|>")
    images = hf.Qwen2VLImageProcessor(patch_size=4, size={"shortest_edge": 256, "longest_edge": 1700})
    sounds, template = hf.WhisperFeatureExtractor(feature_size=8, chunk_length=2), _CHATML.replace("CONTENT", parts)
    angles = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    thinker = hf.Qwen2_5OmniThinkerConfig(
        text_config=_TEXT | {"rope_parameters": angles, "tie_word_embeddings": False},
        vision_config={"depth": 2, "num_heads": 2, "patch_size": 4, **_QWEN_2_5, **_WINDOWS},
        audio_config=_WHISPER | {"n_window": 10, "output_dim": 32},
        **{"image_token_index": 5, "video_token_index": 6, "audio_token_index": 7, "vision_start_token_id": 3},
        **{"audio_start_token_id": 8, "audio_end_token_id": 9},
    )
    _save(folder, thinker, hf.Qwen2_5OmniProcessor(images, hf.Qwen2VLVideoProcessor(), sounds, tokenizer, template))
    tensors = load_file(folder / "model.safetensors")
    tensors = {f"thinker.{name.removeprefix('thinker.')}": tensor for name, tensor in tensors.items()}
    save_file(tensors | {"talker.codec_head.weight": torch.ones(2, 2)}, folder / "model.safetensors", {"format": "pt"})
    hf.Qwen2_5OmniConfig(thinker_config=thinker).save_pretrained(folder)


def _with_audio(image, audio):
    return _PARTS.replace("'IMAGE'", f"'{audio}' if part.type == 'audio' else '{image}'")


def _gemma4(folder):
    names = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
    names |= {"boa_token": "<|audio>", "eoa_token": "<audio|>", "audio_token": "<|audio|>"}
    special = ["<pad>", "<eos>", "<bos>", "<|turn>", "<turn|>", *names.values(), "<|video|>"]
    tokenizer = _tokenizer(special, bos_token="<bos>", eos_token="<eos>", **names)
    template = "<bos>" + _CHATML.replace("<|im_start|>", "<|turn>").replace("<|im_end|>", "<turn|>")
    template = template.replace("CONTENT", _with_audio("<|image|>", "<|audio|>"))
    images = hf.Gemma4ImageProcessor(patch_size=2, pooling_kernel_size=2, max_soft_tokens=70)
    sounds = hf.Gemma4AudioFeatureExtractor(feature_size=8)
    # The last two layers use earlier ones' keys and values, and the window is shorter than a picture.
    kinds = ["full", "sliding", "full", "sliding", "full"]
    text = _TEXT | {"num_hidden_layers": 5, "layer_types": [f"{kind}_attention" for kind in kinds]}
    text |= {"num_kv_shared_layers": 2, "sliding_window": 9, "use_bidirectional_attention": "vision"}
    text |= {"head_dim": 8, "global_head_dim": 16, "final_logit_softcapping": 3.0}
    text |= {"vocab_size_per_layer_input": 400, "hidden_size_per_layer_input": 16}
    tower = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision = {"intermediate_size": 24, "num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 128}
    config = hf.Gemma4Config(
        text_config=text,
        vision_config=tower | vision | {"patch_size": 2, "pooling_kernel_size": 2},
        audio_config=tower | {"subsampling_conv_channels": [8, 4], "output_proj_dims": 12},
        **{"image_token_id": 7, "audio_token_id": 10, "video_token_id": 11},
    )
    _save(folder, config, hf.Gemma4Processor(sounds, images, tokenizer, hf.Gemma4VideoProcessor(), template))


def _llava(is_next):
    def save(folder):
        tokenizer = _tokenizer(["<pad>", "<s>", "</s>", "<image>"], True, bos_token="<s>", eos_token="</s>")
        # LLaVA 1.5's own template ends an answer with nothing but a space.
        ending = "{{ '</s>' if turn.role == 'assistant' }} " if is_next else " "
        template = "{% for turn in messages %}{{ turn.role | upper }}: " + _PARTS.replace("IMAGE", "<image>\n") + ending
        template += "{% endfor %}{{ 'ASSISTANT:' if add_generation_prompt }}"
        sizes = {"size": {"shortest_edge": 16}, "crop_size": _SQUARE}
        shared = {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
        parts = {"vision_config": _TILES | {"model_type": "clip_vision_model"}, "image_token_index": 3}
        if is_next:
            grids = {"image_grid_pinpoints": [[16, 32], [32, 16], [32, 32], [16, 48]]}
            images, text = hf.LlavaNextImageProcessor(**sizes, **grids), {"model_type": "mistral", "sliding_window": 20}
            config, kind = hf.LlavaNextConfig(text_config=_TEXT | text, **parts, **grids), hf.LlavaNextProcessor
        else:
            images, kind = hf.CLIPImageProcessor(**sizes), hf.LlavaProcessor
            config = hf.LlavaConfig(text_config=_TEXT | {"model_type": "llama"}, **parts)
        _save(folder, config, kind(images, tokenizer, chat_template=template, **shared))

    return save


def _idefics(folder):
    tokenizer = _tokenizer(["<pad>", "<s>", "</s>"], True, bos_token="<s>", eos_token="</s>")
    size = len(tokenizer)
    tokenizer.add_tokens(["<fake_token_around_image>", "<image>", "<end_of_utterance>"], special_tokens=True)
    perceiver = {"resampler_n_latents": 3, "resampler_depth": 1, "resampler_n_heads": 2, "resampler_head_dim": 8}
    config = hf.IdeficsConfig(
        **_SIZES | {"num_hidden_layers": 4, "cross_layer_interval": 2, "qk_layer_norms": True},
        **{"vocab_size": size, "additional_vocab_size": 3, "use_resampler": True, "perceiver_config": perceiver},
        vision_config={key.replace("hidden_size", "embed_dim"): value for key, value in _TILES.items()},
    )
    _save(folder, config, hf.IdeficsProcessor(hf.IdeficsImageProcessor(image_size=16), tokenizer))


def _internvl(folder):
    names = {"start_image_token": "<img>", "end_image_token": "</img>", "context_image_token": "<IMG_CONTEXT>"}
    names["video_token"] = "<video>"
    tokenizer = _tokenizer([*_QWEN_TOKENS[:3], *names.values()], eos_token="<|im_end|>", **names)
    template = _CHATML.replace("CONTENT", _PARTS.replace("IMAGE", "<IMG_CONTEXT>\n"))
    images = hf.GotOcr2ImageProcessor(size=_SQUARE, max_patches=4)
    processor = hf.InternVLProcessor(images, tokenizer, hf.InternVLVideoProcessor(), 4, template)
    vision = _TILES | {"image_size": [16, 16], "patch_size": [4, 4]}
    text = _TEXT | {"model_type": "qwen2"}
    _save(folder, hf.InternVLConfig(text_config=text, vision_config=vision, image_token_id=5), processor)


def text_only(kind, has_template=True, **settings):
    def save(folder):
        tokenizer = _tokenizer(_QWEN_TOKENS[:3], eos_token="<|endoftext|>")
        tokenizer.chat_template = _CHATML.replace("CONTENT", "{{ turn.content }}") if has_template else None
        _save(folder, hf.AutoConfig.for_model(kind, **_TEXT | settings), tokenizer, hf.AutoModelForCausalLM)

    return save


def _bagel(folder):
    """The published layout, tensor by tensor."""
    _tokenizer(_QWEN_TOKENS, eos_token="<|im_end|>").save_pretrained(folder)
    text = _TEXT | {"model_type": "qwen2", "rope_theta": 100.0, "rms_norm_eps": 1e-5, "torch_dtype": "float32"}
    vision = _TILES | {"num_hidden_layers": 3, "image_size": 32, "num_channels": 3}
    for name, content in {"llm_config": text, "vit_config": vision, "config": {"model_type": "bagel"}}.items():
        (folder / f"{name}.json").write_text(json.dumps(content))

    def linear(name, rows, columns):
        return {f"{name}.weight": (rows, columns), f"{name}.bias": (rows,)}

    def norm(name):
        return {f"{name}.weight": (16,), f"{name}.bias": (16,)}

    decoder, encoder = {"embed_tokens.weight": (400, 32), "norm.weight": (32,), "norm_moe_gen.weight": (32,)}, {}
    for layer in range(2):
        own = {"self_attn.o_proj.weight": (32, 32), "mlp.down_proj.weight": (32, 48)}
        for name, rows in {"q": 32, "k": 16, "v": 16}.items():
            own |= linear(f"self_attn.{name}_proj", rows, 32) | linear(f"self_attn.{name}_proj_moe_gen", rows, 32)
        own |= {f"self_attn.{name}_norm.weight": (8,) for name in "qk"}
        own |= {f"mlp.{name}_proj.weight": (48, 32) for name in ("gate", "up")}
        own |= {f"{name}_layernorm.weight": (32,) for name in ("input", "post_attention")}
        decoder |= {f"layers.{layer}.{name}": shape for name, shape in own.items()}
        own = linear("mlp.fc1", 48, 16) | linear("mlp.fc2", 16, 48) | norm("layer_norm1") | norm("layer_norm2")
        for name in ("q", "k", "v", "out"):
            own |= linear(f"self_attn.{name}_proj", 16, 16)
        encoder |= {f"encoder.layers.{layer}.{name}": shape for name, shape in own.items()}
    encoder |= linear("embeddings.patch_embedding", 16, 48) | norm("post_layernorm")
    encoder["embeddings.position_embedding.weight"] = (64, 16)
    shapes = {f"language_model.model.{name}": shape for name, shape in decoder.items()}
    shapes |= {f"vit_model.vision_model.{name}": shape for name, shape in encoder.items()}
    shapes |= linear("connector.fc1", 32, 16) | linear("connector.fc2", 32, 32) | linear("vae2llm", 32, 8)
    shapes |= {"language_model.lm_head.weight": (400, 32), "vit_pos_embed.pos_embed": (64, 32)}
    shapes |= {"latent_pos_embed.pos_embed": (9, 32)} | linear("time_embedder.mlp.0", 32, 8) | linear("llm2vae", 8, 32)
    torch.manual_seed(0)
    tensors = {name: 0.2 * torch.randn(shape) + ("norm" in name and "weight" in name) for name, shape in shapes.items()}
    save_file(tensors, folder / "ema.safetensors")
    save_file({"decoder.conv_in.weight": torch.randn(2, 2)}, folder / "ae.safetensors")


_QWEN_2_5 = {"hidden_size": 16, "intermediate_size": 24, "out_hidden_size": 32}
_TAPS = {"depth": 3, "deepstack_visual_indexes": [0, 1], "num_position_embeddings": 36}
_WINDOWS = {"window_size": 16, "fullatt_block_indexes": [1]}
BUILDERS = {
    "idefics3": save_random_model,
    "qwen2_vl": _qwen(
        "qwen2_vl", {"embed_dim": 16, "hidden_size": 32}, {}, "Qwen2VLProcessor", "Qwen2VLVideoProcessor"
    ),
    "qwen2_5_vl": _qwen("qwen2_5_vl", _QWEN_2_5 | _WINDOWS, {}, "Qwen2_5_VLProcessor", "Qwen2VLVideoProcessor"),
    "qwen3_vl": _qwen(
        "qwen3_vl", _QWEN_2_5 | _TAPS, {"mrope_interleaved": True}, "Qwen3VLProcessor", "Qwen3VLVideoProcessor"
    ),
    "qwen2_5_omni": _omni,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "llava": _llava(is_next=False),
    "llava_next": _llava(is_next=True),
    "bagel": _bagel,
    "idefics": _idefics,
    "internvl": _internvl,
    "qwen3": text_only("qwen3", head_dim=8),
    "gemma2": text_only("gemma2", head_dim=8, sliding_window=9, final_logit_softcapping=3.0),
    "gpt2": text_only("gpt2", has_template=False, n_positions=2048, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0),
}
TEXT_ONLY = ("qwen3", "gemma2", "gpt2")
HEARING = ("qwen2_5_omni", "gemma4")
PADDED = ("internvl", "gemma2", "gpt2")
SETTINGS = {"bagel": {"max_size": 32, "min_size": 12}}
