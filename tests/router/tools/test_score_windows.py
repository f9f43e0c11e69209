from tests.support.scoring import lines_of


def test_a_row_whose_only_token_begins_a_window_is_bad_and_stops_no_other(job):
    last_only = {"input_ids": [5, 6, 7, 8, 9], "completion_mask": [0, 0, 0, 0, 1]}
    job.fresh(lines_of(last_only, {"input_ids": [5, 6]}), "--stride", 4, "--window", 4)
    bad, good = job.results()
    assert "lower --stride" in bad["error"] and good["token_ids"] == [6]
