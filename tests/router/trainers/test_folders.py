from logitline.trainers.folders import new_version, remove_other_versions


def test_only_earlier_versions_are_removed(tmp_path):
    root, elsewhere = tmp_path / "root", tmp_path / "elsewhere"
    served, same_step, later_step = (root / new_version(step) for step in (3, 3, 7))
    of_the_user = [root / "checkpoint-3", root / "step-3", root / f"{later_step.name}-best"]
    for folder in [served, same_step, later_step, elsewhere, *of_the_user]:
        folder.mkdir(parents=True)
        (folder / "weights").touch()
    link = root / new_version(1)
    link.symlink_to(elsewhere)

    remove_other_versions(served)

    assert set(root.iterdir()) == {served, link, *of_the_user}
    assert all((folder / "weights").exists() for folder in root.iterdir())
