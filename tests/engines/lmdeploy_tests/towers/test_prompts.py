"""Prompts with images that only lmdeploy can be sent."""

import pytest

pytestmark = [pytest.mark.long, pytest.mark.on_host, pytest.mark.newest]


@pytest.mark.parametrize(
    "scenario",
    [
        "a_prompt_of_token_ids_takes_images",
        "a_template_of_lmdeploys_takes_images",
        "a_text_with_the_images_token_takes_no_part_of_it",
    ],
)
def test_images_take_their_places(run_scenario, scenario):
    run_scenario(f"families.towers.{scenario}")
