"""An admission webhook that adds a sidecar to pods, as a service mesh's does."""

import json
import ssl
import threading
from base64 import b64encode
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import trustme


@contextmanager
def serving(server):
    with server:
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextmanager
def injecting_sidecar(kubectl, host, image, labels):
    """Into the namespace's pods with these labels. It never exits. Yields a list of the pods' owners."""
    sidecar = {
        "name": "mesh-proxy",
        "image": image,
        "command": ["sleep", "infinity"],
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    patch = json.dumps([{"op": "add", "path": "/spec/containers/-", "value": sidecar}])
    owners = []

    class Inject(BaseHTTPRequestHandler):
        def do_POST(self):
            review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            request = review.pop("request")
            owners.append(request["object"]["metadata"]["ownerReferences"][0]["name"])
            answer = {"allowed": True, "patchType": "JSONPatch", "patch": b64encode(patch.encode()).decode()}
            body = json.dumps(review | {"response": answer | {"uid": request["uid"]}}).encode()
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", len(body))
            self.end_headers()
            self.wfile.write(body)

    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert(host).configure_cert(context)
    server = ThreadingHTTPServer((host, 0), Inject)
    server.socket = context.wrap_socket(server.socket, server_side=True)
    webhook = {
        "name": "mesh.example.com",
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "clientConfig": {
            "url": f"https://{host}:{server.server_port}/",
            "caBundle": b64encode(authority.cert_pem.bytes()).decode(),
        },
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": kubectl.namespace}},
        "objectSelector": {"matchLabels": labels},
        "rules": [
            {"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"], "operations": ["CREATE"]}
        ],
    }
    kind = {"apiVersion": "admissionregistration.k8s.io/v1", "kind": "MutatingWebhookConfiguration"}
    with serving(server):
        kubectl.apply(kind | {"metadata": {"name": kubectl.namespace}, "webhooks": [webhook]})
        try:
            yield owners
        finally:
            kubectl("delete", kind["kind"], kubectl.namespace)
