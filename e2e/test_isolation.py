"""What a pool's pods can do to a claim that others share, and what a sidecar can see of them."""

import pytest

from harness.kubectl import CommandError
from harness.models import empty_claim
from harness.pool import Pool
from harness.story import eventually, step
from harness.tiny import roles

CACHE = "/var/cache/tercet/models"


def test_a_sidecar_sees_no_keys_and_a_shared_claim_keeps_its_owner(here, release, pytestconfig):
    pool = Pool(here, "apart", pytestconfig.getoption("direct"))
    spec = roles(1) | {"tools": None, "modelCache": {"claimName": "shared"}}
    spec["prefill"] |= {"replicas": 0}
    sidecar = {
        "name": "sidecar",
        "image": release.image,
        "command": ["sh", "-c", "trap exit TERM; sleep 3600 & wait"],
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    spec["gateway"]["podTemplate"]["spec"]["containers"].append(sidecar)

    with empty_claim(here, "shared", release.image, like_a_disk=True) as as_root:
        with step("another team's files are on the claim, and a pool starts on it"):
            as_root(
                "mkdir theirs && echo weights > theirs/file && chown -R 1234:1234 . && chmod 640 theirs/file"
            )
            before = as_root("find . -printf '%p %U %G %m\\n'")
            pool.apply(**spec)
            pool.wait_ready()
            assert as_root("find . -printf '%p %U %G %m\\n'") == before

        with step("neither a gateway nor a worker can write there, even if the modes allow it"):
            as_root("chmod 777 .")
            for role in ("gateway", "decode"):
                with pytest.raises(CommandError, match="Read-only file system"):
                    here("exec", *pool.pods(role), "-c", role, "--", "touch", f"{CACHE}/file")

        with step("the gateway can read its keys through /proc, and the sidecar cannot"):
            look = ("--", "sh", "-c", "cat /proc/*/root/etc/tercet/keys/* 2>/dev/null; true")
            assert pool.key() in here("exec", *pool.pods("gateway"), "-c", "gateway", *look)
            assert here("exec", *pool.pods("gateway"), "-c", "sidecar", *look) == ""
        pool.delete()
        eventually(lambda: not pool.leftovers())


def test_a_new_claim_that_belongs_to_root_is_given_to_the_pool(here, release):
    pool = Pool(here, "fresh")
    spec = roles(1) | {"tools": None, "modelCache": {"claimName": "new"}}
    spec["prefill"] |= {"replicas": 0}
    with empty_claim(here, "new", release.image, like_a_disk=True) as as_root:
        as_root("mkdir lost+found")
        pool.apply(**spec)
        eventually(lambda: here.get(pool.target)["status"].get("models"), 90)
        assert as_root("stat -c '%g %A' .").split() == ["65532", "drwxrwsr-x"]
        pool.delete()
        eventually(lambda: not pool.leftovers())
