"""The stages that carry a run from its submission to the removal of its Job.

    intake -> buffer -> schedule -> launch -> commit -> supervise | reports | cancel -> clean_up
                                      ^
                               late_submission

A stage is plain code that works on whatever the database says is waiting. A host decides when to
call it, and calling it too often or twice at once does no harm.
"""
