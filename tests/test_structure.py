"""The layers, the private names and the patches are where the architecture page says."""

import ast
import importlib
import importlib.metadata
import re
import sys
from collections import Counter
from contextlib import nullcontext

import lightning as L
import pytest
import torch

from lightning_hsdp._torch.names import FEATURES, NAMES, require
from lightning_hsdp.callbacks import EMA
from lightning_hsdp.support.libraries import _names_in, check_names
from lightning_hsdp.support.patch_table import MARKS, TABLE
from tests.ranks import ROOT, run, run_fresh
from tests.support import STAY_SHARDED, Net, batches, fit, hsdp, loader

PACKAGE = ROOT / "lightning_hsdp"
TREES = {
    path.relative_to(PACKAGE).with_suffix("").as_posix(): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")
}
# From the lowest. A module belongs to the longest of these that its path begins with.
CORE = [
    "support",
    "runtime",
    "_torch",
    "config",
    "mesh",
    "replica_sync",
    "engine/protocol",
    "weights",
    "parallel",
    "sharding",
    "engine/unit_uses",
    "engine/proxy",
    "optim",
    "engine",
    "checkpoint",
    "health",
    "planning",
    "lightning_check",
    "arguments",
    "job",
    "base_strategy",
]
LAYERS = [*CORE, "trainer", "strategy", "callbacks", "fabric", "pytorch_lightning", "cli", "__init__", "__main__"]
LIGHTNING = {"lightning", "pytorch_lightning", "lightning_fabric"}
TABLES = ["_torch.names", "trainer.names", "pytorch_lightning.trainer.names", "fabric.names"]
WITH_PRIVATE_NAMES = (
    "_torch/",
    "trainer/internals",
    "trainer/patches",
    "trainer/launcher",
    "trainer/assumptions",
    "fabric/internals",
    "fabric/assumptions",
)


def imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def layer_of(path):
    return max((layer for layer in LAYERS if f"{path}/".startswith(f"{layer}/")), key=len, default="__init__")


def test_a_layer_imports_only_from_those_below_it_and_the_core_knows_no_lightning():
    for file, tree in TREES.items():
        layer = layer_of(file)
        for top, *rest in imports(tree):
            assert not (top in LIGHTNING and layer in CORE), file
            if top == "lightning_hsdp":
                imported = layer_of("/".join(rest))
                assert LAYERS.index(imported) <= LAYERS.index(layer), (file, rest)
                assert layer != "fabric" or imported in (*CORE, "fabric"), (file, rest)


def test_the_files_that_serve_both_trainers_use_only_imports_that_can_be_redirected():
    for file in (file for file in TREES if file.startswith(("strategy", "trainer/", "callbacks/"))):
        for node in ast.walk(TREES[file]):
            assert not (isinstance(node, ast.Import) and any(a.name.startswith("lightning") for a in node.names)), file
            assert not (isinstance(node, ast.ImportFrom) and node.module in ("lightning", "lightning_hsdp")), file


def test_every_imported_package_is_declared():
    declared = {
        re.sub("[-_]", "", name).lower() for name in re.findall(r'"([\w-]+)', (ROOT / "pyproject.toml").read_text())
    }
    owners = importlib.metadata.packages_distributions()
    for top in {path[0] for tree in TREES.values() for path in imports(tree)} - {
        *sys.stdlib_module_names,
        "lightning_hsdp",
    }:
        assert {re.sub("[-_]", "", name).lower() for name in owners.get(top, [top])} & declared, top


def foreign_private_names(tree):
    def is_private(name):
        return name.startswith("_") and not name.endswith("__")

    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            yield node.attr, ast.unparse(node.value) in ("self", "cls", "super()", "owner", "recording")
    for path in imports(tree):
        if path[0] != "lightning_hsdp":
            yield from ((name, False) for name in path if is_private(name))


def test_private_names_are_listed_and_used_only_in_their_files():
    tables = [importlib.import_module(f"lightning_hsdp.{name}").NAMES for name in TABLES]
    tables += FEATURES.values()
    listed = {word for table in tables for row in table.items() for word in re.findall(r"\w+", " ".join(row))}
    public = {"_replace", "_exit", "_current_frames", "_inner"}  # The last is our own.
    for file, tree in TREES.items():
        # Transformers and PEFT are optional, so their names are looked up where they are used.
        for name, is_own in foreign_private_names(tree) if "huggingface/" not in file else ():
            if not is_own and name not in public:
                assert file.startswith(WITH_PRIVATE_NAMES) and name in listed, (file, name)


@pytest.mark.quick
@pytest.mark.parametrize("table", TABLES)
def test_each_private_name_resolves_and_a_missing_one_is_an_error(table):
    names = importlib.import_module(f"lightning_hsdp.{table}").NAMES
    check_names("it", "1.0.3", ["1.0"], names)
    for path in names:
        with pytest.raises(ImportError, match=re.escape(f"it 1.0.3 lacks {path}._gone. lightning_hsdp is tested with")):
            check_names("it", "1.0.3", ["1.0"], {path: "_gone"})


@pytest.mark.quick
def test_a_name_that_one_feature_needs_is_missed_only_by_that_feature():
    def body():
        for feature in FEATURES:
            require(feature)
        _names_in.cache_clear()
        del (
            torch._foreach_lerp_,
            torch.nn.init._no_grad_trunc_normal_,
            torch.distributed.distributed_c10d._set_pg_timeout,
        )
        for name in [name for name in sys.modules if name.startswith("lightning_hsdp._torch")]:
            del sys.modules[name]
        for file in (file for file in TREES if file.startswith("_torch/")):
            importlib.import_module(f"lightning_hsdp.{file.replace('/', '.')}")
        fit(hsdp("cpu", 1, {"timeout": 30}), Net(), 1)
        with pytest.raises(ImportError, match="lacks torch._foreach_lerp_. `EMA` needs that."):
            fit(hsdp("cpu", callbacks=[EMA(0.5)]), Net(), 2)

    run_fresh(body, 1)


def attributes(tree):
    return [node for node in ast.walk(tree) if isinstance(node, ast.Attribute)]


def test_every_attribute_of_fsdp2s_objects_that_we_read_or_write_is_listed():
    listed = {word for names in NAMES.values() for word in re.findall(r"\w+", names)}
    trees = [TREES[f"_torch/fsdp2/{file}"] for file in ("state", "group", "parameter", "unit")]
    members = [member for tree in trees for cls in tree.body if isinstance(cls, ast.ClassDef) for member in cls.body]
    overrides = {m.name for m in members if "override" in map(ast.unparse, getattr(m, "decorator_list", ()))}
    own = {member.name for member in members if isinstance(member, ast.FunctionDef)} - overrides
    own |= {member.target.id for member in members if isinstance(member, ast.AnnAssign)}
    own |= {m.targets[0].id for m in members if isinstance(m, ast.Assign)}
    theirs = re.compile(r"(self\._(group|state)|group|state|inner|param|info|super\(\)|\w+\._(state|comm)_ctx)$")
    used = set(overrides)
    for tree in trees:
        is_subclass = "class Unit:" not in ast.unparse(tree)
        for node in attributes(tree):
            owner = ast.unparse(node.value)
            if theirs.match(owner) or (is_subclass and owner == "self"):
                used.add(node.attr)
    unlisted = sorted(name for name in used - own - listed if not name.startswith("__"))
    assert not unlisted, " ".join(unlisted)


def test_outside_set_up_and_checkpoints_only_the_protocol_sends_host_messages():
    senders = {"maximum", "bounds", "all_equal", "anywhere", "gather", "gather_on_first", "first", "barrier"}
    is_host_group = re.compile(r"(world|host|peers|ranks|leaders|replica)\)?$")
    for file, tree in TREES.items():
        sent = {node.attr for node in attributes(tree) if is_host_group.search(ast.unparse(node.value))} & senders
        if layer_of(file) in ("parallel", "engine/proxy", "optim", "engine", "callbacks", "job"):
            assert not sent, file
        assert "maximum" not in sent or file.startswith(("mesh/", "engine/protocol/")), file


def test_the_protocols_table_has_every_message():
    table = set(re.findall(r"`(\w+)`", ast.get_docstring(TREES["engine/protocol/__init__"])))
    for file in ("agreements", "backward"):
        functions = {node.name for node in TREES[f"engine/protocol/{file}"].body if isinstance(node, ast.FunctionDef)}
        assert {name for name in functions if not name.startswith("_")} <= table
    trees = [tree for file, tree in TREES.items() if file.startswith("engine/protocol/")]
    defined = {node.name for tree in trees for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}
    rows = re.findall(r"^\| (`[^|.]+) \| \w", ast.get_docstring(TREES["engine/protocol/__init__"]), re.M)
    assert len(rows) > 20 and set(re.findall(r"`(\w+)`", " ".join(rows))) <= defined


def test_only_replica_sync_sends_tensors_between_replicas():
    for file, tree in TREES.items():
        if not file.startswith(("mesh/", "replica_sync/")):
            calls = [ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Call)]
            collectives = [
                call for call in calls if re.match(r"dist\.(all_|broadcast|reduce)|(bounds|mean)_over", call)
            ]
            assert [call for call in collectives if not re.search(r"replica\.group|self\._?group", call)] == [], file


def test_no_two_classes_share_a_name():
    names = Counter(node.name for tree in TREES.values() for node in tree.body if isinstance(node, ast.ClassDef))
    assert {name for name, count in names.items() if count > 1} == {"HSDPStrategy", "HSDPPrecision"}


def test_only_the_runtime_has_mutable_globals_and_no_cache_is_a_latch():
    for file, tree in TREES.items():
        for node in tree.body if file != "runtime" else ():
            if isinstance(node, ast.Assign | ast.AnnAssign) and node.value is not None:
                is_container = re.match(
                    r"\{\}$|\[\]$|set\(\)|Weak|itertools\.count|threading\.local|functools\.cache|Patches",
                    ast.unparse(node.value),
                )
                assert not is_container, (file, node.lineno)
            if isinstance(node, ast.FunctionDef) and "cache" in " ".join(map(ast.unparse, node.decorator_list)):
                assert ast.unparse(node.returns) != "None", (file, node.name)
        assert not any(isinstance(node, ast.Global) for node in ast.walk(tree)), file


def test_a_line_has_one_statement():
    """Two names may swap their values, or take a function's results."""
    for file, tree in TREES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.Assign):
                target, value = node.targets[0], node.value
                assert len(node.targets) == 1, (file, node.lineno)
                if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
                    assert set(map(ast.unparse, target.elts)) == set(map(ast.unparse, value.elts)), (file, node.lineno)
            assert not (isinstance(node, ast.Expr) and isinstance(node.value, ast.IfExp | ast.BoolOp)), (
                file,
                node.lineno,
            )


def test_every_row_of_the_patch_table_is_used_and_every_mark_has_a_row():
    texts = {
        n.value
        for file, tree in TREES.items()
        if file != "support/patch_table"
        for n in ast.walk(tree)
        if isinstance(n, ast.Constant)
    }
    assert TABLE.keys() <= texts
    assert {text for text in texts if isinstance(text, str) and text.startswith("_hsdp_")} == MARKS.keys()


@pytest.mark.parametrize("fails", [False, True])
def test_teardown_leaves_the_trainer_and_the_users_objects_unpatched(fails):
    class Manual(Net):
        automatic_optimization = False

        def training_step(self, batch, index):
            seen.extend(patched(self.trainer, self))
            if fails:
                raise ZeroDivisionError

    def patched(trainer, model):
        fit = trainer.fit_loop
        owners = [fit, fit.epoch_loop, fit.epoch_loop.val_loop, trainer.predict_loop, trainer._signal_connector]
        owners += [trainer._checkpoint_connector, *trainer.callbacks, *trainer.optimizers, *model.modules()]
        found = [
            name for owner in owners for name in dict.keys(vars(owner)) if callable(getattr(type(owner), name, None))
        ]
        as_long_as_the_shards = "__deepcopy__", "__reduce_ex__", "_apply", "forward", "register_parameter"
        found = [name for name in found if name not in as_long_as_the_shards]
        return found + ["scaler"] * (type(trainer.precision_plugin.scaler) is not torch.amp.GradScaler)

    def body():
        callbacks = [L.pytorch.callbacks.ModelCheckpoint()]
        trainer = hsdp(
            "cpu", 1, {"accumulate_unsharded": True, **STAY_SHARDED}, precision="16-mixed", callbacks=callbacks
        )
        with pytest.raises(ZeroDivisionError) if fails else nullcontext():
            trainer.fit(model := Manual(), loader(batches(1)))
        assert model.device_mesh is trainer.strategy.device_mesh
        return set(seen), patched(trainer, model)

    seen = []
    during, after = run(body, 1)[0]
    assert {"on_advance_end", "zero_grad", "file_exists", "toggle_optimizer", "scaler"} <= during and after == []
