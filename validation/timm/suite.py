"""A classifier gets a recipe's checks, with a stricter gate at lower precisions."""

from genexport.runtime.recipe.driver import RecipeDriver
from genexport.validation.checks.comparison import wanting_headroom
from genexport.validation.checks.outcome import Outcome
from genexport.validation.recipe.suite import RecipeSuite

PHOTO_HEADROOM = 4  # other pictures have cost two and a half times as much as the built-in ones


class TimmSuite(RecipeSuite):
    """A recipe's inputs are the user's own kind of data, but a few photographs stand for all of a classifier's."""

    needs_headroom = True

    def _forward(self, driver: RecipeDriver) -> Outcome:
        outcome = super()._forward(driver)
        return outcome if driver.precision == "fp32" else wanting_headroom(outcome, PHOTO_HEADROOM)
