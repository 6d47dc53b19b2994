"""Beat's decisions, which beat, the one-shot tick and the test kit all run.

1. `replica` is the process. Each tick serves every schedule through an `elector`.
2. `elector` stands by until it has the `lease`. Then `reconcile` stores the entries in the code.
3. `dispatcher` is the leader's loop. Start reading at `Dispatcher.step`.
4. `working_set` has the entries that are due soon, which `loader` reads from the store.
5. `backlog` has those that cannot simply be sent, and `planner` works out what they owe.
6. `chores` run beside the loop: `settler` writes history, and `recovery` finds lost runs.
"""
