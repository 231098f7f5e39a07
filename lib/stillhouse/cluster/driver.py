"""A small Job that runs `stillhouse submit` inside the cluster, and the least that it must be allowed."""

from stillhouse.cluster import Api, Object, names
from stillhouse.cluster.manifests import KINDS, KINDS_OF, batch_spec, lifetime, new_object, recipe_data
from stillhouse.cluster.pod import RECIPE, driver_pod
from stillhouse.digests import digest
from stillhouse.recipe import Recipe


def driver_objects(recipe: Recipe, api: Api) -> list[Object]:
    account, settings = names.object_name(recipe.name, "driver"), recipe.model_dump(mode="json", exclude_defaults=True)
    # A Job cannot be changed, so another recipe makes another one.
    name = f"{account}-{digest(settings, api)[:8]}"
    *helpers, workload = KINDS_OF[api]
    rules = [
        *(_rule(kind, ["create", "list", "delete"]) for kind in helpers),
        _rule(workload, ["create", "get", "list", "delete"]),
        {"apiGroups": [""], "resources": ["pods", "events"], "verbs": ["list"]},
        {"apiGroups": [""], "resources": ["pods/log"], "verbs": ["get"]},
    ]
    subject = {"kind": "ServiceAccount", "name": account}
    role = {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": account}
    pod = driver_pod(recipe, name, ["submit", RECIPE, "--api", api], account)
    limits = lifetime(recipe)
    limits["activeDeadlineSeconds"] *= 3
    parts: list[tuple[str, str, Object]] = [
        ("ServiceAccount", account, {}),
        ("Role", account, {"rules": rules}),
        ("RoleBinding", account, {"subjects": [subject], "roleRef": role}),
        ("ConfigMap", name, recipe_data(settings)),
        ("Job", name, {"spec": limits | batch_spec(pod)}),
    ]
    return [new_object(recipe, kind, its_name, "driver", body) for kind, its_name, body in parts]


def _rule(kind: str, verbs: list[str]) -> Object:
    return {"apiGroups": [KINDS[kind].rpartition("/")[0]], "resources": [f"{kind.lower()}s"], "verbs": verbs}
