"""Signs an attestation as another system would, from docs/approvals.md alone.

attest.py KEY_FILE CLAIMS_JSON ARGUMENTS_JSON prints the attestation.
"""

import base64
import hashlib
import json
import secrets
import sys
import time
from pathlib import Path

import rfc8785
from joserfc import jwt
from joserfc.jwk import ECKey


def main(key_file: str, claims: str, arguments: str) -> None:
    digest = hashlib.sha256(rfc8785.dumps(json.loads(arguments))).digest()
    now = int(time.time())
    own = {
        "arguments_sha256": base64.urlsafe_b64encode(digest).rstrip(b"=").decode(),
        "jti": secrets.token_urlsafe(16),
        "iat": now,
        "exp": now + 300,
    }
    key = ECKey.import_key(Path(key_file).read_text())
    header = {"alg": "ES256", "typ": "attestation+jwt"}
    print(jwt.encode(header, json.loads(claims) | own, key))


if __name__ == "__main__":
    main(*sys.argv[1:])
