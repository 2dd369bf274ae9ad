import configparser

from packaging.requirements import Requirement

from tests import tiny


def requirements():
    setup = configparser.ConfigParser()
    setup.read(tiny.ROOT / "setup.cfg")
    lists = [setup["options"]["install_requires"], *setup["options.extras_require"].values()]
    found = (Requirement(line) for text in lists for line in text.strip().splitlines())
    return {need.name: need for need in found if need.name != "bier_jax"}


def test_every_dependency_has_a_lower_bound():
    assert [name for name, need in requirements().items() if ">=" not in str(need.specifier)] == []


def test_array_record_is_left_out_on_windows():
    marker = requirements()["array-record"].marker
    platforms = ("linux", "darwin", "win32")
    assert [marker.evaluate({"sys_platform": name}) for name in platforms] == [True, True, False]
