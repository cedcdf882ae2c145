"""Images, videos and sounds, with the encoder's cache and the prefix cache on."""

import pytest

from dlpatch.engines.shared.features import SPEECH, VISION
from dlpatch.kernels.fallbacks import GRAPH
from tests.engines.harness.checks import compare, questions
from tests.engines.harness.checks.questions import ask, prompt_of, tower_driver
from tests.engines.harness.checks.situations import CHUNK_TOKENS
from tests.engines.harness.media import Question, image, sound, video, words
from tests.engines.harness.models import checkpoint
from tests.engines.harness.models.tokenizer import SPECIAL_IDS
from tests.engines.harness.protocol import Options
from tests.engines.harness.starts import Start, on

IMAGE_TOKEN = SPECIAL_IDS["<|image_pad|>"]
WITHOUT_VIDEO = ("gemma3_vision", "mistral3")
# The tokens of one image see each other, so no chunk may end among them.
BIDIRECTIONAL = ("gemma3_vision", "gemma4_vision")
# A step must hold a whole video of Gemma 4, whose frames take 70 tokens or more.
CHUNKS = {"gemma4_vision": 384}
STARTS = [Start(family) for family in VISION]
SHORT = [Start("qwen3_vl")]


def options_for(target, family, dtype=None, **changes) -> Options:
    driver = target.driver
    chunk = CHUNKS.get(family, CHUNK_TOKENS)
    sizes = {"chunk_tokens": chunk, "cache_tokens": 4096, "max_length": 512, "max_batch": 4}
    caching = {"prefix_caching": not driver.gap("prefix_caching", family)}
    arguments = {"engine_arguments": dict(tower_driver(driver.engine).ARGUMENTS)}
    model = questions.in_layout_of(driver.engine, checkpoint(family))
    dtype = dtype or target.exact_dtype(family)
    return Options(model, dtype, **sizes | caching | arguments | changes)


@pytest.fixture
def engine(target, start):
    return target.shared(target.offline, options_for(target, start.family, start.dtype))


@pytest.mark.newest
@on([*STARTS, Start("qwen3_vl", "bfloat16")], short=SHORT)
def test_one_image(target, engine, start):
    steps = ask(engine, Question(image(engine.model, 3, 5, seed=1), words(engine.model, 9, "one")))
    ops = {"vision_attention", *(["span_attention"] if start.family in BIDIRECTIONAL else [])}
    assert ops <= engine.observed.ops()
    if target.simulate:
        target.assert_fused(engine, {"vision_attention"})
    # Gemma 4's widest heads are beyond some vendors' kernels, with or without images.
    is_beyond = start.family == "gemma4_vision" and "paged_attention" in engine.observed.fallbacks()
    if target.decodes_in_graphs and not is_beyond:
        assert GRAPH not in engine.observed.fallbacks() and engine.observed.read("graph_steps"), steps


@pytest.mark.newest
@on(STARTS, short=SHORT)
def test_several_images_beside_other_requests(engine):
    model = engine.model
    first, second, between = (
        image(model, 4, 4, seed=2),
        image(model, 5, 2, seed=3),
        words(model, 5, "between"),
    )
    ask(
        engine,
        Question(first, between, second, words(model, 4, "several")),
        Question(words(model, 20, "text alone")),
        # The encoder's cache has these by now, for other positions.
        Question(second, first, second, between),
    )


@pytest.mark.newest
@pytest.mark.needs("video")
@on([start for start in STARTS if start.family not in WITHOUT_VIDEO], short=SHORT)
def test_video(engine):
    ask(engine, Question(video(engine.model, 4, 4, 5, seed=4), words(engine.model, 6, "video")))


@pytest.mark.newest
@pytest.mark.needs("chunked_prefill")
@on(STARTS, short=SHORT)
def test_an_image_across_the_end_of_a_chunk(engine, start):
    model, chunk = engine.model, engine.options.chunk_tokens
    before, after = words(model, chunk - 28, "chunks"), words(model, 30, "chunks")
    question = Question(before, image(model, 6, 8, seed=5), after)
    places = [place for place, token in enumerate(prompt_of(model, question)) if token == IMAGE_TOKEN]
    assert places[0] < chunk < places[-1]
    ((first_chunk,), *_) = ask(engine, question)
    assert first_chunk.new <= chunk or start.family in BIDIRECTIONAL


@pytest.mark.newest
@pytest.mark.needs("prefix_caching")
@on(STARTS, short=SHORT)
def test_two_images_at_the_same_place_share_no_prefix(engine):
    model = engine.model
    before, after = words(model, 20, "same place"), words(model, 270, "same place")
    one, other = (Question(before, image(model, 6, 8, seed), after) for seed in (6, 7))
    prompt = prompt_of(model, one)
    assert prompt == prompt_of(model, other)
    gap = abs(questions.logprobs(model, one, [0]) - questions.logprobs(model, other, [0])).max()
    assert gap > 10 * compare.margin("float32"), "the answer does not depend on the image"

    # A recurrent state may be kept only once a second prompt has the prefix.
    for _ in range(2):
        ask(engine, one)
    assert ask(engine, one)[0][0].cached > prompt.index(IMAGE_TOKEN), "the image was not taken from the cache"
    assert ask(engine, other)[0][0].cached <= prompt.index(IMAGE_TOKEN)


@pytest.mark.newest
@on([Start(family) for family in SPEECH], short=[])
def test_sounds(engine):
    model = engine.model
    before, after = words(model, 20, "sounds"), words(model, 130, "sounds")
    # The second has the same tokens as the first.
    for seed in (1, 2):
        ask(engine, Question(before, sound(1.5, seed), after))
    # A long sound has several windows, and spans chunks. Those of one question are equally long, because
    # transformers pads them to the longest, which changes the last frame.
    ask(
        engine,
        Question(sound(1.5, 3), before, sound(1.5, 1)),
        Question(before, sound(11, 4)),
        Question(before),
    )


@pytest.mark.parametrize(
    "family",
    [
        "qwen2_5_vl",
        pytest.param("qwen2_vl", marks=pytest.mark.long),
        pytest.param("qwen3_vl", marks=[pytest.mark.long, pytest.mark.newest]),
    ],
)
def test_images_through_the_chat_api(target, family):
    assert_answers_about_images(target, family)


def assert_answers_about_images(target, family, **changes):
    options = Options(checkpoint(family), target.dtypes[0], cache_tokens=2048, max_length=512, **changes)
    with target.serve(options) as server:
        model = server.model
        # The second has the same tokens as the first: a cached prefix must not stand in for it.
        for sizes in ([(3, 5, 1)], [(3, 5, 2)], [(2, 2, 3), (4, 3, 4)], []):
            question = Question(*(image(model, *size) for size in sizes), words(model, 9, len(sizes)))
            answers = server.endpoint("chat").complete([], questions.SAMPLING, messages=question.messages())
            questions.assert_right(model, [question], answers, server.dtype)
        assert "vision_attention" in server.observed.ops()
        if target.simulate:
            target.assert_fused(server, {"vision_attention"})
