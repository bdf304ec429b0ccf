"""`widthwise resume STUDY`: the study's own command again, which finds its finished trials."""

from ...trainer.errors import UserError
from ..stored.study_folder import StudyFolder, has_finished
from ..terminal.output import say
from .base.target import resume_target
from .kinds import KINDS, Result


def resume_study(study: StudyFolder, overrides: tuple[str, ...]) -> Result:
    saved = study.saved()
    if has_finished(saved) and not overrides:
        say("This study has finished already.")
        run = resume_target(study)
        return saved["result"] | ({"run": run} if run else {})
    if not saved.get("request"):
        raise UserError(
            f"{study.path} does not record its command; type that again, and it goes on from its finished trials"
        )
    return KINDS[saved["kind"]].resume(study, overrides)
