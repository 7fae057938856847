"""An OIDC issuer on loopback."""

import json
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import jwt
from cryptography.hazmat.primitives.asymmetric import ec, rsa

AUDIENCE = "api://baton"


class LocalIssuer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Documents)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.keys = {"rsa": ("RS256", rsa.generate_private_key(65537, 2048))}
        self.add_key("ec")
        self.published = ["rsa", "ec"]
        self.jwks_uri, self.fetches, self.status = f"{self.url}/keys", 0, 200
        Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def add_key(self, name):
        self.keys[name] = "ES256", ec.generate_private_key(ec.SECP256R1())

    def token(self, key="ec", kid=None, **claims):
        """A claim that is given as None is left out."""
        claims = {"iss": self.url, "aud": AUDIENCE, "sub": "ann", "exp": time.time() + 600} | claims
        algorithm, secret = self.keys[key]
        return jwt.encode({name: each for name, each in claims.items() if each}, secret, algorithm, {"kid": kid or key})

    def key_set(self):
        def public(name):
            algorithm, secret = self.keys[name]
            key = secret if algorithm == "HS256" else secret.public_key()
            return jwt.get_algorithm_by_name(algorithm).to_jwk(key, as_dict=True) | {"kid": name}

        return {"keys": [{"kty": "unknown"}, *map(public, self.published)]}

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()


class _Documents(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.fetches += self.path == "/keys"
        documents = {
            "/keys": self.server.key_set(),
            "/.well-known/openid-configuration": {"jwks_uri": self.server.jwks_uri},
        }
        self.send_response(self.server.status)
        self.end_headers()
        self.wfile.write(json.dumps(documents[self.path]).encode())

    def log_message(self, *arguments):
        pass
