"""AgentDet through its commands, on tiny randomly initialized pretrained models."""

import json
import shutil
import signal
import subprocess
import sys
from contextlib import nullcontext

import pytest
import torch
import transformers
from fake_segmenter import save_tiny_sam
from PIL import Image
from safetensors.torch import save_file
from synthetic_dataset import COLORS, write_dataset
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import petdino_agentdet
from petdino_agentdet import regions
from petdino_agentdet.blackboard import ImageFeatures
from petdino_agentdet.box_tokens import END
from petdino_agentdet.judge import DecodingState
from petdino_agentdet.knowledge_base import KnowledgeBase
from petdino_agentdet.model_directory import ModelDirectory
from petdino_agentdet.network import IGNORE_INDEX, JudgePrompt
from petdino_agentdet.pretrained import VisionEncoder
from petdino_agentdet.training import JudgeTrainer
from petdino_core import load, open_dataset
from petdino_core.runtime import Runtime

CLASS_NAMES = list(COLORS)
FP32 = Runtime.choose("cpu", "fp32")
LAYER_CONFIG = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION_CONFIG = LAYER_CONFIG | {"image_size": 32, "patch_size": 8}
VOCABULARY = ["?", "Find", "Refine", "red", "green", "blue", "square", "corner", "side", "photo", "end"]
TEXT_CONFIG = LAYER_CONFIG | {"vocab_size": len(VOCABULARY)}


def save_pretrained(model, directory):
    model.save_pretrained(directory)
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(VOCABULARY)}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing("$A end", special_tokens=[("end", len(VOCABULARY) - 1)])
    tokenizer.save(str(directory / "tokenizer.json"))
    (directory / "preprocessor_config.json").write_text(json.dumps({"image_mean": [0.5] * 3, "image_std": [0.5] * 3}))
    return directory


@pytest.fixture(scope="module")
def root(tmp_path_factory, petdino):
    """A directory with a dataset, three pretrained models, a knowledge base and a recipe."""
    root = tmp_path_factory.mktemp("agentdet")
    write_dataset(root / "dataset", 12)
    torch.manual_seed(0)
    dino_config = transformers.Dinov2Config(**VISION_CONFIG, initializer_range=0.1)
    save_pretrained(transformers.Dinov2Model(dino_config), root / "dino")
    language_config = transformers.Qwen3Config(**TEXT_CONFIG, num_key_value_heads=1, head_dim=16)
    save_pretrained(transformers.Qwen3ForCausalLM(language_config), root / "language")
    text_config = TEXT_CONFIG | {"bos_token_id": 0, "eos_token_id": 10}
    clip_config = transformers.CLIPConfig(text_config=text_config, vision_config=VISION_CONFIG, projection_dim=4)
    save_pretrained(transformers.CLIPModel(clip_config), root / "clip")
    petdino(*make_build_command(root, root / "kb.safetensors"))
    (root / "recipe.toml").write_text(
        f"""base = "small"
        steps = 3
        alignment_epochs = 1
        trackers = []
        [parts]
        language = "{root / "language"}"
        vision = "{root / "dino"}"
        side = 64
        qformer_width = 32
        qformer_layers = 1"""
    )
    return root


@pytest.fixture(scope="module")
def model(root, petdino):
    """The directory of a trained model."""
    overrides = "alignment_epochs=30", "alignment_rate=0.01", "steps=200", "rate=0.01", "qformer_rate_multiple=0.3"
    petdino(*make_train_command(root, root / "model", *overrides))
    return root / "model"


def make_build_command(root, output_path, *options):
    return (
        "agentdet",
        "build-kb",
        root / "dataset",
        "--out",
        output_path,
        "--dino",
        root / "dino",
        "--side",
        64,
        *options,
    )


def make_train_command(root, output_directory, *overrides, kb_path=None):
    options = ["--data", root / "dataset", "--kb", kb_path or root / "kb.safetensors", "--precision", "fp32"]
    for override in overrides:
        options += ["--set", override]
    return "agentdet", "train", root / "recipe.toml", "--out", output_directory, *options


def make_trainer(root, output_directory, *overrides, kb_path=None):
    knowledge_base = KnowledgeBase.load(kb_path or root / "kb.safetensors")
    dataset = open_dataset(root / "dataset")
    return JudgeTrainer(root / "recipe.toml", dataset, knowledge_base, output_directory, overrides, FP32)


def test_trained_model_generalizes_to_new_images(model, petdino, tmp_path):
    write_dataset(tmp_path / "new", 8, seed=1)
    petdino("eval", tmp_path / "new", "--protocol", "text", "--model", model, "--out", tmp_path / "out")
    assert json.loads((tmp_path / "out" / "metrics.json").read_text())["AP50"] > 30


def test_blackboard_and_chain_orders_give_equal_detections(root, model, petdino, tmp_path):
    petdino("agentdet", "variant", model, "--out", tmp_path / "chain", "--set", "order=chain")
    assert ModelDirectory.load(tmp_path / "chain").inference_settings.order == "chain"
    image_paths = [root / "dataset" / f"{index}.png" for index in range(4)]
    command = "detect", *image_paths, "--out", "-", "--threshold", 0.1
    expected = petdino(*command, "--model", model, "--text", *CLASS_NAMES).stdout
    assert expected.count('"label"') >= 4
    assert petdino(*command, "--model", tmp_path / "chain", "--text", *reversed(CLASS_NAMES)).stdout == expected


def test_loss_covers_only_target_tokens_and_language_model_trains_only_adapters(root, tmp_path):
    trainer = make_trainer(root, tmp_path / "out")
    network = trainer.network
    builder = trainer.sample_builder
    features = ImageFeatures(open_dataset(root / "dataset")[0].load().image)
    references = builder.pinner.retrieve_references(features, CLASS_NAMES, trainer.knowledge_base.entries)["red square"]
    prompts = [JudgePrompt("red square", features.get_patches(builder.judge_encoder), torch.ones(4), references)]
    target = [5, 6, 7, 8, END]
    (sequence,), (labels,) = network.build_sequences(prompts, network.run_qformer(prompts)[0], [torch.tensor(target)])
    prompt_lengths = {"text": 3, "image size": 2, "references": 1 + 3 + 1, "queries": 1 + 13 + 1}
    assert labels.tolist() == [IGNORE_INDEX] * sum(prompt_lengths.values()) + target
    assert len(sequence) == len(labels)
    adapter_names = [name for name in network.get_trainable_weights() if name.startswith("language.")]
    assert len(adapter_names) == 2 * 7
    assert all("lora_" in name for name in adapter_names)


@torch.no_grad()
def test_beam_search_matches_uncached_decoding_and_improves_with_width(model):
    network = load(model, "cpu", "fp32").judge.network
    patches = torch.randn(8, 32, 8, 8, generator=torch.Generator().manual_seed(0))
    names = ["red", "red square"] * 4
    prompts = [JudgePrompt(name, grid, torch.ones(4)) for name, grid in zip(names, patches, strict=True)]

    def compute_uncached_probabilities(prompt, tokens):
        """Return the distribution at each of `tokens`, from one forward pass over this prompt only."""
        (sequence,), _ = network.build_sequences([prompt], network.run_qformer([prompt])[0], [tokens])
        hidden = network.language.model(inputs_embeds=sequence[None]).last_hidden_state
        log_probs = network.compute_log_probs(hidden[0, -5:-1])
        log_probs[0, END] = -torch.inf
        return log_probs.softmax(1)

    log_likelihoods = {}
    for beam_count in 1, 16:
        tokens, confidences, _ = DecodingState(network, prompts).search_box(torch.arange(8), beam_count)
        probabilities = torch.stack(list(map(compute_uncached_probabilities, prompts, tokens, strict=True)))
        is_near = (torch.arange(101) - tokens[..., None]).abs() <= 5
        assert confidences == pytest.approx((probabilities[..., :101] * is_near).sum(2).prod(1) ** 0.25, abs=1e-4)
        if beam_count == 1:
            assert probabilities.argmax(2).equal(tokens)
        log_likelihoods[beam_count] = probabilities.gather(2, tokens[..., None]).log().sum()
    assert log_likelihoods[16] > log_likelihoods[1]


def test_text_tokens_are_counted_as_malformed_and_dropped(root, petdino, tmp_path):
    text_only_model = make_trainer(root, tmp_path / "model", "inference.scout_threshold=0").export_model()
    text_only_model.weights["answers_out.bias"][-2:] = -9  # The biases of the coordinates and of END.
    text_only_model.save(tmp_path / "model")
    options = "--model", tmp_path / "model", "--out", tmp_path / "out"
    result = petdino("detect", root / "dataset" / "0.png", "--text", *CLASS_NAMES, *options)
    assert "0 found" in result.stdout
    assert "generated 3 boxes" in result.stderr
    assert "3 malformed and 0 out of frame" in result.stderr


@pytest.mark.parametrize(
    ("size_wh", "tokens", "expected_box"),
    [((8, 8), [25, 25, 75, 100], [2, 2, 6, 8]), ((3000, 20), [10, 0, 60, 1], [300, 0, 1800, 20])],
)
def test_extreme_image_sizes_map_tokens_to_pixels(model, petdino, tmp_path, monkeypatch, size_wh, tokens, expected_box):
    search_box = DecodingState.search_box

    def search_fixed_box(state, rows, beam_count):
        _, confidences, rows = search_box(state, rows, beam_count)
        return torch.tensor(tokens).repeat(len(rows), 1), confidences, rows

    monkeypatch.setattr(DecodingState, "search_box", search_fixed_box)
    overrides = "--set", "scout_threshold=0", "--set", "least_chance=0"
    petdino("agentdet", "variant", model, "--out", tmp_path / "model", *overrides)
    detector = load(tmp_path / "model", "cpu", "fp32")
    (candidates,) = detector.predict(detector.encode(Image.new("RGB", size_wh, "red")), ["red square"])
    assert candidates.boxes.tolist() == [pytest.approx(expected_box, abs=1e-3)] * 3


@pytest.mark.parametrize("size_wh", [(8, 8), (3000, 20)])
def test_detect_accepts_extreme_sizes_and_warns_only_about_unknown_names(model, petdino, tmp_path, size_wh):
    Image.new("RGB", size_wh, "red").save(tmp_path / "image.png")
    result = petdino(
        "detect", tmp_path / "image.png", "--text", "Red_Square", "unicorn", "--model", model, "--out", "-"
    )
    record = json.loads(result.stdout)
    assert (record["width"], record["height"]) == size_wh
    assert "no example of unicorn, so" in result.stderr


def test_training_resumes_to_equal_weights_after_interrupt(root, petdino, tmp_path):
    def interrupt_after_step_2(report):
        if report.steps_done == 2:
            signal.raise_signal(signal.SIGINT)

    petdino(*make_train_command(root, tmp_path / "uninterrupted"))
    for _ in range(2):  # Once in each stage.
        assert not make_trainer(root, tmp_path / "resumed").run(lambda _: nullcontext(interrupt_after_step_2)).finished
    petdino(*make_train_command(root, tmp_path / "resumed"))
    expected = ModelDirectory.load(tmp_path / "uninterrupted").compute_fingerprint()
    assert ModelDirectory.load(tmp_path / "resumed").compute_fingerprint() == expected
    assert "differs in rate" in petdino(*make_train_command(root, tmp_path / "resumed", "rate=0.5"), status=1).output


def test_training_does_not_resume_on_replaced_images(root, petdino, tmp_path):
    copy = shutil.copytree(root, tmp_path / "copy")
    petdino(*make_train_command(copy, tmp_path / "run"))
    Image.open(copy / "dataset/0.png").rotate(180).save(copy / "dataset/0.png")
    assert "differs in images" in petdino(*make_train_command(copy, tmp_path / "run"), status=1).output


def test_checkpoint_keys_are_prefixed_weight_names(model):
    """The compatibility tests fix the weight names, so this fixes the keys of stored training runs."""
    expected = {f"network.{name}" for name in ModelDirectory.load(model).weights}
    assert set(torch.load(model / "checkpoint.pt")["parameters"]) == expected


def test_few_shot_training_uses_only_shots_of_novel_class(root, petdino, tmp_path):
    kb_path = tmp_path / "kb.safetensors"
    petdino(*make_build_command(root, kb_path, "--novel", "blue square", "--shots", 1))
    entries = KnowledgeBase.load(kb_path).entries
    assert len(entries.image_digests[entries.labels == 2].unique()) == 1
    builder = make_trainer(root, tmp_path / "out", kb_path=kb_path).sample_builder
    images = [builder.encode_image(index) for index in builder.image_indices]
    (shot_image,) = (image for image in images if "blue square" in image.boxes_by_name)
    assert len(shot_image.boxes_by_name["blue square"]) == 1
    assert "blue square" not in shot_image.references
    assert not any("blue square" in image.hard_negatives for image in images)


def test_eval_reports_base_and_novel_classes_separately(root, model, petdino, tmp_path):
    kb_path = tmp_path / "kb.safetensors"
    petdino(*make_build_command(root, kb_path, "--novel", "blue square", "--shots", 1))
    petdino("agentdet", "variant", model, "--kb", kb_path, "--out", tmp_path / "model")
    table = petdino("agentdet", "eval", tmp_path / "model", root / "dataset", "--out", tmp_path / "scores").stdout
    per_class = json.loads((tmp_path / "scores" / "metrics.json").read_text())["per_class"]
    assert per_class["red square"]["AP50"] > 0
    for group, names in {"all": CLASS_NAMES, "base": CLASS_NAMES[:2], "novel, 1-shot": CLASS_NAMES[2:]}.items():
        (row,) = (line for line in table.splitlines() if line.strip().startswith(group))
        expected = [sum(per_class[name][metric] for name in names) / len(names) for metric in ("AP", "AP50")]
        assert [float(cell) for cell in row.split()[-2:]] == pytest.approx(expected, abs=0.051)


def test_attributes_assign_each_region_to_phrase_of_its_class(root, model, petdino, tmp_path):
    (tmp_path / "attributes.txt").write_text("red square: red corner, red side\nblue square: blue corner\n")
    kb_path = tmp_path / "kb.safetensors"
    options = "--attributes", tmp_path / "attributes.txt", "--clip", root / "clip", "--precision", "fp32"
    petdino(*make_build_command(root, kb_path, *options))
    knowledge_base = KnowledgeBase.load(kb_path)
    entries = knowledge_base.entries
    phrases = knowledge_base.header.phrases
    assert entries.scores.min() >= 0.22
    assert [phrases[index][0] for index in entries.attribute_indices] == entries.labels.tolist()
    clip = transformers.CLIPModel.from_pretrained(root / "clip")
    expected = clip.get_text_features(torch.tensor([[3, 6, 0, 3, 7, 10]])).pooler_output[0].detach()
    actual = knowledge_base.phrase_embeddings[phrases.index((0, "red square: red corner"))]
    assert actual == pytest.approx(expected / expected.norm(), abs=1e-5)

    overrides = "inference.scout_threshold=0", "inference.least_chance=0", "inference.longest_answer=4"
    petdino(*make_train_command(root, tmp_path / "out", *overrides, "inference.refine=false", kb_path=kb_path))
    image_path = root / "dataset" / "0.png"
    detector = load(tmp_path / "out", "cpu", "fp32")
    list(detector.predict(detector.encode(Image.open(image_path)), CLASS_NAMES))
    assert detector.judge.box_counts["generated"] == len(CLASS_NAMES)
    petdino("agentdet", "update-kb", kb_path, image_path, "--out", tmp_path / "new.safetensors")
    assert KnowledgeBase.load(tmp_path / "new.safetensors").header == knowledge_base.header
    result = petdino("agentdet", "variant", model, "--kb", kb_path, "--out", tmp_path / "variant", status=2)
    assert "clip = None" in result.output


def test_update_writes_accepted_regions_to_new_file(root, petdino, tmp_path):
    kb_path = tmp_path / "kb.safetensors"
    new_path = tmp_path / "new.safetensors"
    petdino(*make_build_command(root, kb_path, "--capacity", 1000))
    original_bytes = kb_path.read_bytes()
    original = KnowledgeBase.load(kb_path)
    write_dataset(tmp_path / "unlabelled", 3, seed=2)
    command = "agentdet", "update-kb", kb_path, tmp_path / "unlabelled", "--overwrite", "--out"
    assert "never changed in place" in petdino(*command, kb_path, status=2).output
    assert "passed the gate: 0." in petdino(*command, new_path, "--entry-match", 1).output

    (tmp_path / "unlabelled" / "empty.jpg").touch()
    result = petdino(*command, new_path, status=3)
    assert "empty.jpg" in result.stderr
    assert kb_path.read_bytes() == original_bytes
    entries = KnowledgeBase.load(new_path).entries
    added = entries[~torch.isin(entries.image_digests, original.entries.image_digests)]
    assert len(entries) == len(original.entries) + len(added) > len(original.entries)
    assert f"passed the gate: {len(added)}." in result.stdout
    assert (added.embeddings * original.class_means[added.labels]).sum(1).min() >= 0.7
    result = petdino("agentdet", "update-kb", new_path, tmp_path / "unlabelled", "--out", tmp_path / "again", status=3)
    assert "passed the gate: 0." in result.output


def test_knowledge_base_records_sam_and_detection_uses_it(root, model, petdino, tmp_path, monkeypatch):
    monkeypatch.setattr(regions, "_SAM_INPUT_SIDE", 64)
    monkeypatch.setattr(regions, "_MIN_PREDICTED_IOU", 0)  # An untrained model predicts about 0.5.
    monkeypatch.setattr(regions.SlicProposer, "segment_crop", None)
    sam_directory = save_tiny_sam(tmp_path / "sam")
    kb_path = tmp_path / "kb.safetensors"
    options = "--regions", "sam", "--sam", sam_directory, "--novel", ",".join(CLASS_NAMES), "--shots", 1
    petdino(*make_build_command(root, kb_path, *options))
    knowledge_base = KnowledgeBase.load(kb_path)
    assert knowledge_base.header.sam == str(sam_directory)
    assert len(knowledge_base.entries) > len(CLASS_NAMES)
    assert b'format_version\\": 2' in kb_path.read_bytes()
    petdino("agentdet", "variant", model, "--kb", kb_path, "--out", tmp_path / "variant")
    assert len(load(tmp_path / "variant").detect(root / "dataset" / "0.png", CLASS_NAMES, threshold=0))


def test_vision_encoder_loads_image_tower_of_blip_2(root, tmp_path):
    text_config = TEXT_CONFIG | {"model_type": "opt", "ffn_dim": 8, "word_embed_proj_dim": 32}
    config = transformers.Blip2Config(vision_config=VISION_CONFIG, qformer_config=TEXT_CONFIG, text_config=text_config)
    blip = transformers.Blip2ForConditionalGeneration(config)
    encoder = VisionEncoder(str(save_pretrained(blip, tmp_path)), 48, FP32)
    assert all(map(torch.equal, encoder.model.parameters(), blip.vision_model.parameters(), strict=True))
    image = open_dataset(root / "dataset")[0].load().image
    assert encoder(image).shape == VisionEncoder(str(root / "clip"), 48, FP32)(image).shape == (32, 6, 6)


def test_invalid_input_gives_one_line_error(root, model, petdino, tmp_path):
    newer_model = shutil.copytree(model, tmp_path / "newer_model")
    (newer_model / "config.json").write_text('{"plugin": "agentdet", "format_version": 2}')
    save_file({}, tmp_path / "newer_kb", {"agentdet": '{"format_version": 3}'})
    kb_path = tmp_path / "kb.safetensors"
    output_directory = tmp_path / "out"
    detect_command = "detect", root / "dataset" / "0.png", "--out", "-", "--model"
    for arguments, status, expected_message in [
        (make_build_command(root, root / "kb.safetensors"), 2, "--overwrite"),
        (make_build_command(root, kb_path, "--novel", "voc1"), 2, "--shots"),
        (make_build_command(root, kb_path, "--novel", "voc1", "--shots", 1), 2, "no class 'bird'"),
        (make_build_command(root, kb_path, "--sam", "facebook/sam2.1-hiera-tiny"), 2, "needs --regions sam"),
        (make_build_command(root, kb_path, "--regions", "sam", "--sam", root / "dino"), 1, "as SAM 2"),
        (make_build_command(root, kb_path, "--dino", root / "language"), 1, "a qwen3 model"),
        (make_build_command(root, kb_path, "--dino", tmp_path / "missing"), 1, "neither a Hub id nor"),
        (make_train_command(root, output_directory, kb_path=model / "model.safetensors"), 1, "not a knowledge base"),
        (make_train_command(root, output_directory, kb_path=tmp_path / "newer_kb"), 1, "upgrade petdino"),
        (make_train_command(root, output_directory, f"parts.language={root / 'dino'}"), 1, "as a language model"),
        (("agentdet", "variant", model, "--out", output_directory, "--set", "beam=2"), 2, "'beams'"),
        ((*detect_command, newer_model, "--text", "a"), 1, "upgrade petdino"),
        ((*detect_command, "agentdet", "--text", "a"), 2, "no published weights"),
    ]:
        (line,) = (line for line in petdino(*arguments, status=status).stderr.splitlines() if "Error" in line)
        assert expected_message in line
    assert not kb_path.exists()
    assert not output_directory.exists()


def test_missing_extra_is_named_in_error(root, petdino, tmp_path, monkeypatch):
    monkeypatch.setattr(petdino_agentdet, "find_spec", lambda name: None)
    assert '".[agentdet]"' in petdino(*make_build_command(root, tmp_path / "kb.safetensors"), status=1).output
    assert not (tmp_path / "kb.safetensors").exists()


def test_command_module_imports_no_heavy_dependency():
    code = (
        "import sys, petdino_agentdet.command; print(sorted({'numpy', 'peft', 'skimage', 'torch'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
