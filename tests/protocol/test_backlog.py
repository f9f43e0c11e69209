from logitline_protocol.backlog import Backlog
from logitline_protocol.lines import Done, PromptLogprob, Scores, Token


def test_a_burst_is_spread_over_steps_and_holds_up_no_other_slot():
    scores = Scores(-1.0, 1, [5] * 1000, [-1.0] * 1000)
    burst = [*(PromptLogprob(0, position, scores) for position in range(1000)), Done(0, "length")]
    backlog = Backlog()
    steps = [backlog.exchange([*burst, Token(1, 0, 7)])]
    while backlog:
        steps.append(backlog.exchange([Token(1, len(steps), 7)]))
    assert len(steps) == 8
    assert [lines[0] for lines in steps] == [Token(1, index, 7) for index in range(8)]
    assert [line for lines in steps for line in lines[1:]] == burst
