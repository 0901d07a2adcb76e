import pytest
import trustme

import omnictl


@pytest.fixture(scope="session")
def issue(tmp_path_factory):
    """Makes a peer's TLS files. By default the fleet's CA signs its certificate."""
    ours = trustme.CA()

    def issue(signer=ours, name="omnictl"):
        folder, leaf = tmp_path_factory.mktemp("tls"), signer.issue_cert(name)
        for file, blob in {"ca": ours.cert_pem, "cert": leaf.cert_chain_pems[0], "key": leaf.private_key_pem}.items():
            blob.write_to_path(folder / file)
        return omnictl.Tls(folder / "ca", folder / "cert", folder / "key")

    return issue
