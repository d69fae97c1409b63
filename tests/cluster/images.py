"""Builds and runs images with Buildah, in a store of their own and with no registry."""

import pathlib
import shutil

from support import ROOT, run

CONTAINERFILE = ROOT / "native/packaging/Containerfile"
# The Debian release that each of its arguments names.
BASES = {"BUILD_BASE": "bookworm", "BASE": "trixie"}
OWN_CERTIFICATES = pathlib.Path("usr/local/share/ca-certificates")


def apt_sources(**fields):
    """The addresses of the machine's own sources of Debian packages."""
    filters = [f"{name}: {value}" for name, value in fields.items()]
    return run("apt-get", "indextargets", "--format", "$(REPO_URI)", *filters).split()


class Store:
    def __init__(self, folder):
        self.folder = folder
        self.buildah = ["buildah", "--root", folder / "images", "--runroot", folder / "state"]

    def run(self, *words, timeout=600):
        return run(*self.buildah, *words, timeout=timeout).strip()

    def make_base(self, release):
        """An image like Debian's own, which trusts the certificates that this machine does."""
        name, tree = f"localhost/{release}", self.folder / release
        if name in self.run("images", "--format", "{{.Name}}").split():
            return name
        mirror = apt_sources(Origin="Debian", Label="Debian")[0]
        security = apt_sources(Origin="Debian", Label="Debian-Security")[0]
        options = ["--variant=minbase", "--include=ca-certificates"]
        # What debootstrap mounts then ends with it.
        run("unshare", "--mount", "debootstrap", *options, release, tree, mirror, timeout=3600)
        with (tree / "etc/apt/sources.list").open("a") as sources:
            print(f"deb {security} {release}-security main", file=sources)
        shutil.copytree("/" / OWN_CERTIFICATES, tree / OWN_CERTIFICATES, dirs_exist_ok=True)
        run("chroot", tree, "sh", "-c", "update-ca-certificates && apt-get clean")
        container = self.run("from", "scratch")
        self.run("add", container, tree, "/")
        self.run("commit", "--rm", container, name)
        shutil.rmtree(tree)
        return name

    def build(self, target, *options):
        name = f"localhost/coracle-{target}"
        bases = [f"--build-arg={it}={self.make_base(release)}" for it, release in BASES.items()]
        # chroot needs no cgroups, so it works within a container too.
        flags = ["--isolation=chroot", "--layers", "--pull-never", *bases, *options]
        what = ["--file", CONTAINERFILE, "--target", target, "--tag", name, ROOT]
        self.run("build", *flags, *what, timeout=2 * 3600)
        return name

    def run_in(self, image, *command, options=()):
        container = self.run("from", "--pull-never", image)
        try:
            return self.run("run", "--isolation=chroot", *options, container, "--", *command)
        finally:
            self.run("rm", container)
