"""Images and videos, in the ways that only lmdeploy has or gets wrong."""

import inspect
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

from tests.engines.harness.checks import compare, questions
from tests.engines.harness.media import Question, image, video, words
from tests.engines.harness.models import checkpoint
from tests.engines.harness.models.tokenizer import SPECIAL_IDS
from tests.engines.harness.protocol import Request, Sampling
from tests.engines.harness.text import random_prompt
from tests.engines.lmdeploy_tests.driver import driver, engine_of
from tests.engines.lmdeploy_tests.scenarios.engine import started
from tests.engines.lmdeploy_tests.towers.driver import answers, messages
from tests.engines.survey.models import tiny_checkpoint

IMAGE_TOKEN = SPECIAL_IDS["<|image_pad|>"]


def _two_images(model):
    return Question(
        image(model, 3, 5, 1), words(model, 5, "between"), image(model, 2, 2, 2), words(model, 4, "after")
    )


def _assert_right(model, question, *chats):
    with started(model, cache_tokens=2048, max_length=512) as pipeline:
        given = answers(pipeline, [messages(question), *chats], questions.SAMPLING)
    questions.assert_right(model, [question] * len(given), given, "float32")


def gemma_sees_each_image_in_its_place():
    model = checkpoint("gemma3_vision")
    question = _two_images(model)
    # lmdeploy's own way to place images: all in one text, with a mark for each.
    (chat,) = messages(question)
    first, between, second, after = chat["content"]
    marked = {"type": "text", "text": f"<IMAGE_TOKEN>{between['text']}<IMAGE_TOKEN>{after['text']}"}
    _assert_right(model, question, [chat | {"content": [marked, first, second]}])


def llava_next_sees_images_of_two_shapes():
    model = tiny_checkpoint("LlavaNextForConditionalGeneration").folder
    first, second = image(model, 3, 9, 1), image(model, 8, 8, 2)
    _assert_right(model, Question(first, words(model, 5, "between"), second, words(model, 4, "after")))


def llama4_reads_every_text_of_a_message():
    model = tiny_checkpoint("Llama4ForConditionalGeneration").folder
    _assert_right(model, _two_images(model))


def glm_sees_two_images():
    _assert_right(checkpoint("glm4v"), _two_images(checkpoint("glm4v")))


def glm_reads_text_without_its_tower():
    model, prompt = checkpoint("glm4v"), random_prompt(9, "text alone")
    with started(model, engine_arguments={"language_model_only": True}) as pipeline:
        ((answer,),) = driver.generate(pipeline, [Request(prompt, Sampling(6))])
    compare.assert_greedy(model, prompt, answer, "float32")


def kimi_sees_a_video():
    model = checkpoint("kimi_k25")
    _assert_right(
        model, Question(video(model, 8, 4, 5, seed=4), image(model, 2, 2, 2), words(model, 6, "video"))
    )


def a_prompt_of_token_ids_takes_images():
    for model in map(checkpoint, ("gemma3_vision", "glm4v")):
        question = Question(image(model, 3, 5, 1), words(model, 5, "ids"))
        prompt = questions.prompt_of(model, question)
        short = [
            now for before, now in zip([0, *prompt], prompt, strict=False) if not before == now == IMAGE_TOKEN
        ]
        (chat,) = messages(question)
        _assert_right(
            model, question, [chat | {"content": [{"type": "text", "text": short}, chat["content"][0]]}]
        )


def a_template_of_lmdeploys_takes_images():
    from lmdeploy.model import MODELS
    from lmdeploy.vl.engine import load_vl_model

    model = tiny_checkpoint("LlavaForConditionalGeneration").folder
    chat = [{"type": "text", "text": "A"}, {"type": "image", "data": None}, {"type": "text", "text": "B"}]
    front_end = load_vl_model(model, "pytorch")
    prompt = front_end.get_input_prompt([{"role": "user", "content": chat}], MODELS.get("llava-v1")())
    assert "USER: A<image>\nB ASSISTANT:" in prompt, prompt


def a_text_with_the_images_token_takes_no_part_of_it():
    model = checkpoint("qwen2_5_vl")
    question = Question(image(model, 3, 5, 1), words(model, 5, "neighbour"))
    stray = [*random_prompt(9, "stray"), IMAGE_TOKEN, *random_prompt(3, "stray")]
    with started(model, cache_tokens=2048, max_length=512) as pipeline, ThreadPoolExecutor(1) as client:
        scheduler, sizes = engine_of(pipeline).scheduler, []
        schedule = scheduler.schedule

        def wait_for_both(*arguments, **options):
            if not sizes and len(scheduler.waiting) < 2:
                return SimpleNamespace(running=[], swap_in_map={}, swap_out_map={})
            sizes.append(len((output := schedule(*arguments, **options)).running))
            return output

        scheduler.schedule = wait_for_both
        text = client.submit(driver.generate, pipeline, [Request(stray, questions.SAMPLING)])
        seen = answers(pipeline, [messages(question)], questions.SAMPLING)
        ((read,),) = text.result()
    assert sizes[0] == 2
    questions.assert_right(model, [question], seen, "float32")
    compare.assert_greedy(model, stray, read, "float32")


def the_norms_across_ranks_are_not_compiled():
    from lmdeploy.pytorch.models import internvl, internvl3_hf

    for module in (internvl, internvl3_hf):
        for norm in (module.pre_rms_norm, module.post_rms_norm):
            assert inspect.unwrap(norm) is norm, "the norm is compiled"
