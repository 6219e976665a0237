"""Whole jobs, which only call the layers below.

Read check.py first. It tries the devices that are present, with the help of check_sum.py and check_training.py.
finetune.py takes conversations to an exported model, by the choices of finetune_plan.py.
tune.py chooses among settings, by the plan of tune_plan.py.
milestones.py is the process in which a training run has its samples and benchmarks made.
statement.py writes the page that is signed.
"""
