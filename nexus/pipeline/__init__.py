"""The stages that carry a run from its submission to its expiry.

    intake -> buffer -> schedule -> launch -> commit -> supervise -> conclude -> clean_up -> retention
                                      ^                 reports | cancel
                               late_submission

A stage is plain code that works on whatever the database says is waiting. A host decides when to
call it, and calling it too often does no harm.
"""
