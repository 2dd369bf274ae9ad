import configparser

from packaging.requirements import Requirement

from tests import tiny

setup = configparser.ConfigParser()
setup.read(tiny.ROOT / "setup.cfg")


def requirements():
    lists = [setup["options"]["install_requires"], *setup["options.extras_require"].values()]
    found = (Requirement(line) for text in lists for line in text.strip().splitlines())
    return {need.name: need for need in found if need.name != "bier_jax"}


def test_every_dependency_has_a_lower_bound():
    assert [name for name, need in requirements().items() if ">=" not in str(need.specifier)] == []


def test_array_record_is_left_out_on_windows():
    marker = requirements()["array-record"].marker
    platforms = ("linux", "darwin", "win32")
    assert [marker.evaluate({"sys_platform": name}) for name in platforms] == [True, True, False]


def test_the_wheel_holds_every_package_and_its_files():
    shipped = setup["options.package_data"]
    packages, left_out = {"bier_jax.configs"}, []
    for file in (tiny.ROOT / "bier_jax").rglob("[!.]*.*"):
        package = ".".join(file.parent.relative_to(tiny.ROOT).parts)
        if file.suffix == ".py":
            packages.add(package)
        elif file.suffix != ".pyc" and not any(map(file.match, shipped.get(package, "").split())):
            left_out.append(file)
    assert set(setup["options"]["packages"].split()) == packages
    assert left_out == []
