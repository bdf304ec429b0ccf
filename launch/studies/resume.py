"""`widthwise resume STUDY`: the study's own command again, which finds its finished trials."""

from ...trainer.errors import UserError
from ..stored.study_folder import StudyFolder, has_finished
from ..terminal.output import say
from .base.target import recorded_launch, resume_target
from .kinds import KINDS, Result


def resume_study(study: StudyFolder, overrides: tuple[str, ...]) -> Result:
    """Once it has finished and launched its target, what is resumed is that run, unless the study's keys change."""
    saved = study.saved()
    kind = KINDS[saved["kind"]]
    if has_finished(saved):
        launch = recorded_launch(saved)
        others = tuple(word for word in overrides if word != f"{kind.section}.launch=true")
        changes_the_study = any(word.partition(".")[0] in (kind.section, *kind.borrows) for word in others)
        if not overrides or (launch and not changes_the_study):
            say("This study has finished already.")
            run = resume_target(study, launch, others) if launch else None
            return saved["result"] | ({"run": run} if run else {})
    if not saved.get("request"):
        raise UserError(
            f"{study.path} does not record its command; type that again, and it goes on from its finished trials"
        )
    return kind.resume(study, overrides)
