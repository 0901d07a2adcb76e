"""What every engine's HTTP server says about omnictl."""

import urllib.parse

from tests.conformance.base import SharedEngine
from tests.conformance.subject import last_headers, open_url

#: It would end a header, a label and a log line if it were not escaped.
AWKWARD = 'poli"cy é,\\'


class HttpTests(SharedEngine):
    def test_headers_say_what_made_an_answer(self, subject, fleet):
        def made(adapter):
            subject.answer(adapter)
            headers = last_headers().items()
            return {key[8:]: urllib.parse.unquote(value) for key, value in headers if key.startswith("omnictl-")}

        update_id = f"step\r\n{subject.status().header.version}"
        version = fleet.update_weights(subject.tensors("b"), update_id=update_id).version
        weights = {"version": str(version), "update-id": update_id}
        assert made(None) == weights
        fleet.add_lora(AWKWARD, subject.peft_model("a", "x"), version=41)
        assert made(AWKWARD) == {**weights, "adapter": AWKWARD, "adapter-version": "41"}

    def test_our_metrics_are_on_the_engines_route(self, subject, fleet):
        from prometheus_client.parser import text_string_to_metric_families

        def samples():
            with open_url(f"{subject.url}/metrics", headers={"Accept-Encoding": "gzip"}) as reply:
                families = text_string_to_metric_families(reply.read().decode())
            found = (sample for family in families for sample in family.samples)
            return {sample.name: sample.value for sample in found if sample.labels.get("kind", "weights") == "weights"}

        fleet.update_weights(subject.tensors("a"))
        before = samples()
        size = fleet.update_weights(subject.tensors("b")).bytes
        after = samples()
        assert after["omnictl_bytes_total"] - before["omnictl_bytes_total"] == size
        assert after["omnictl_pause_seconds_count"] - before["omnictl_pause_seconds_count"] == 1
        assert after["omnictl_ready"] == 1
