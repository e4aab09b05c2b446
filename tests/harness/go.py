"""Go for the tests. Its one module dependency is served from a folder, so that no Go registry is needed."""

import json
import os
import re
import subprocess
import zipfile
from pathlib import Path

from .support import CACHE, ROOT

MODULE = "go.bytecodealliance.org/pkg"


def environment(folder: Path) -> dict[str, str]:
    """The crate that generates the bindings holds the source of the module that they use."""
    command = ["cargo", "metadata", "--locked", "--format-version", "1"]
    crates = json.loads(subprocess.run(command, cwd=ROOT / "tests/bindings", stdout=subprocess.PIPE, check=True).stdout)
    source = next(
        Path(it["manifest_path"]).parent / "src" for it in crates["packages"] if it["name"] == "wit-bindgen-go"
    )
    (version,) = re.findall(r'const REMOTE_PKG_VERSION: &str = "(.+)"', (source / "lib.rs").read_text())

    served = folder / MODULE / "@v"
    served.mkdir(parents=True)
    (served / "list").write_text(version)
    (served / f"{version}.info").write_text(json.dumps({"Version": version}))
    (served / f"{version}.mod").write_text((source / "pkg/go.mod").read_text())
    with zipfile.ZipFile(served / f"{version}.zip", "w", strict_timestamps=False) as archive:
        for path in [source / "pkg/go.mod", *(source / "pkg/wit").rglob("*.*")]:
            archive.write(path, f"{MODULE}@{version}/{path.relative_to(source / 'pkg')}")
    return {
        "PATH": f"{CACHE}/go/bin:{os.environ['PATH']}",
        "GOPROXY": folder.as_uri(),
        "GOSUMDB": "off",
        "GOTOOLCHAIN": "local",
        "GOFLAGS": "-modcacherw",
        "GOMODCACHE": str(folder / "modules"),
        "GOCACHE": str(CACHE / "go-build"),
    }
