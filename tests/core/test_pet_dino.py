"""The network behind the detector's interface, on unusual inputs."""

import numpy as np
import pytest
import torch
import weights
from PIL import Image

import petdino_core
from petdino_core.backends import chunking
from petdino_core.structures.boxes import denormalize_boxes, normalize_boxes
from petdino_core.structures.phrases import Caption, clean_class_name, make_distinct_phrases

IMAGE = Image.open(weights.REFERENCE / "images" / "coffee.png").convert("RGB")
CUP = torch.tensor([[170.0, 18, 412, 285]])


@pytest.fixture(scope="module")
def detector(tiny_model):
    return petdino_core.load(tiny_model, precision="fp32")


def predict_both_routes(detector, image=IMAGE):
    encoded = detector.encode(image)
    vectors = detector.embed(encoded, [torch.tensor([[0, 0, image.width / 2, image.height / 2]])])
    return [next(detector.predict(encoded, prompts)) for prompts in (vectors, ["cup", "tea spoon"])]


@pytest.mark.parametrize("size", [(7350, 150), (150, 7350), (8, 8), (1, 1), (5000, 1)])
def test_any_shape_gives_a_result(detector, size):
    for candidates in predict_both_routes(detector, IMAGE.resize(size)):
        assert len(candidates.boxes) and candidates.scores.isfinite().all()
        assert (candidates.boxes >= 0).all() and (candidates.boxes <= torch.tensor(size * 2)).all()


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_reduced_precision_stays_close(detector, tiny_model, precision):
    reduced = petdino_core.load(tiny_model, precision=precision)
    prompts = [each.embed(each.encode(IMAGE), [CUP]) for each in (detector, reduced)]
    torch.testing.assert_close(*prompts, atol=0.06, rtol=0)
    # Near ties swap ranks, and with them an untrained model's unrelated query embeddings: so compare loosely.
    for exact, candidates in zip(predict_both_routes(detector), predict_both_routes(reduced), strict=True):
        assert candidates.boxes.dtype == candidates.scores.dtype == torch.float32 and candidates.scores.isfinite().all()
        assert torch.cdist(exact.boxes, candidates.boxes, p=torch.inf).amin(1).median() < 6


def test_pixels_and_names_enter_in_float32_whatever_the_precision(detector, tiny_model, monkeypatch):
    monkeypatch.setattr(chunking, "CHUNK_TOKENS", 10**9)

    def record_first_outputs(detector):
        seen = []
        stage = detector.network.backbone.stages[0]
        parts = stage.embed[0], stage.blocks[0].qkv, detector.network.bert
        hooks = [part.register_forward_hook(lambda part, inputs, output: seen.append(output)) for part in parts]
        detector.detect(IMAGE, ["a name that is new"])
        for hook in hooks:
            hook.remove()
        assert len(seen) == 3
        return seen

    torch.testing.assert_close(
        record_first_outputs(petdino_core.load(tiny_model, precision="bf16")), record_first_outputs(detector)
    )


def test_encoded_image_is_unchanged_by_use(detector):
    encoded = detector.encode(IMAGE)
    first = next(detector.predict(encoded, ["cup"]))
    next(detector.predict(encoded, detector.embed(encoded, [CUP])))
    assert torch.equal(next(detector.predict(encoded, ["cup"])).scores, first.scores)


def test_every_one_of_1203_names_is_scored(detector):
    passes = list(detector.predict(detector.encode(IMAGE), [f"kind number {n}" for n in range(1203)]))
    assert torch.cat([each.labels for each in passes]).tolist() == list(range(1203))
    assert all((each.scores > 0).all() for each in passes)


def test_class_prompt_does_not_depend_on_the_other_classes(detector):
    encoded, many = detector.encode(IMAGE), [CUP + shift for shift in torch.arange(300) / 10]
    torch.testing.assert_close(detector.embed(encoded, many)[:1], detector.embed(encoded, [CUP]), atol=1e-5, rtol=0)


def test_score_reproduces_predicted_scores(detector):
    encoded = detector.encode(IMAGE)
    vectors = detector.embed(encoded, [CUP, CUP / 2])
    candidates = next(detector.predict(encoded, vectors))
    torch.testing.assert_close(detector.score(candidates.features, vectors).sigmoid(), candidates.scores)


def test_visual_route_does_not_use_bert(tiny_model):
    detector = petdino_core.load(tiny_model)
    detector.network.bert = detector.network.enhancer.fusions = None
    assert len(detector.detect(IMAGE, {"cup": CUP.tolist()}, threshold=0))


@pytest.mark.parametrize("name", ["🦒", "\u200b", "word " * 300])
def test_name_that_cannot_be_tokenized_is_rejected(detector, name):
    with pytest.raises(petdino_core.PetDinoError, match=r"cannot tokenize|longer than"):
        list(detector.predict(detector.encode(IMAGE), ["cup", name]))


def test_only_the_name_in_a_caption_is_scored(detector):
    encoded = detector.encode(IMAGE)
    parts = [Caption("red", suffix="cup"), Caption("cup", prefix="red"), "red cup"]
    red, cup, both = (next(detector.predict(encoded, [phrase])).scores for phrase in parts)
    assert not torch.allclose(red, cup)
    torch.testing.assert_close((red + cup) / 2, both)


def test_names_that_would_collide_keep_their_parentheses():
    names = ["Bat (Animal)", "bat_(sport)", "saucer_(crockery)", "St. Bernard", "(unsure)"]
    assert make_distinct_phrases(names) == ["Bat (Animal)", "bat (sport)", "saucer", "St. Bernard", "(unsure)"]
    assert clean_class_name("bat_(sport)") == "bat "


def test_boxes_survive_the_round_trip():
    rng = np.random.default_rng(0)
    for size in map(tuple, rng.integers(1, 9000, (20, 2)).tolist()):
        boxes = torch.tensor(np.sort(rng.random((30, 2, 2)), axis=1) * size).flatten(1).float()
        torch.testing.assert_close(
            denormalize_boxes(normalize_boxes(boxes, size), torch.tensor(size)), boxes, atol=0.01, rtol=0
        )


def test_batch_with_different_prompts_per_image_equals_single_images(detector):
    images = [IMAGE, IMAGE.transpose(Image.Transpose.FLIP_LEFT_RIGHT).resize((300, 200)), IMAGE.rotate(180)]
    boxes = [[CUP, torch.cat([CUP / 2, CUP / 3])], [CUP / 2], [CUP, CUP / 2, CUP / 4]]
    encodings = detector.encode_batch([detector.preprocess_image(image) for image in images], {"text"})
    vectors = detector.embed_batch(encodings, boxes)
    expected_vectors = [detector.embed(detector.encode(image), each) for image, each in zip(images, boxes, strict=True)]
    torch.testing.assert_close(vectors, expected_vectors, atol=1e-5, rtol=0)
    for prompts in vectors, [["cup", "tea spoon"], ["saucer"], ["cup", "tea spoon"]]:
        batches = list(detector.predict_batch(encodings, prompts))
        assert sorted(index for batch in batches for index in batch.image_indices) == [0, 1, 2]
        for batch in batches:
            for row, index in enumerate(batch.image_indices):
                (expected,) = detector.predict(detector.encode(images[index]), prompts[index])
                is_prompt = batch.labels[row] >= 0
                torch.testing.assert_close(batch.scores[row][:, is_prompt].cpu(), expected.scores, atol=1e-5, rtol=0)
                torch.testing.assert_close(batch.boxes[row].cpu(), expected.boxes, atol=1e-2, rtol=0)
                assert not batch.scores[row][:, ~is_prompt].any()
