"""An HTTP proxy that adds to MiniStack the rules of SQS's documentation that it lacks.

- A queue cannot be created for 60 seconds after one of that name was deleted.
- A new queue is not usable at once. Here its first use fails.
- A message cannot be hidden beyond 12 hours from its first receipt.
"""

import http.client
import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

MAX_HIDDEN_SECONDS = 12 * 3600
_LEGACY_CODES = {
    "QueueDeletedRecently": "AWS.SimpleQueueService.QueueDeletedRecently",
    "QueueDoesNotExist": "AWS.SimpleQueueService.NonExistentQueue",
}


class SqsError(Exception):
    """Fails a call. Its arguments are SQS's error code and message."""


class SqsRules(ThreadingHTTPServer):
    """The proxy, with the state that its rules need."""

    def __init__(self, upstream_port):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream_port = upstream_port
        self.created = []  # the name in each CreateQueue, even if it was refused
        self.region = None  # for which the last call was signed
        self._skipped = 0
        self._deleted_at = {}  # by queue name
        self._new = set()  # of queue names
        self._received_at = {}  # by message id
        self._message_ids = {}  # by receipt
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def skip(self, seconds):
        """Move forward the clock of these rules. MiniStack's own timers do not follow."""
        self._skipped += seconds

    def handle_error(self, *_):
        """Say nothing, as tests kill clients on purpose."""

    def check(self, action, request):
        """Raise SqsError if SQS would refuse the request."""
        now, name = self._now(), _queue_name(request)
        if action == "CreateQueue":
            self.created.append(name)
            if now < self._deleted_at.get(name, -60) + 60:
                raise SqsError("QueueDeletedRecently", "You must wait 60 seconds after deleting")
        elif name in self._new:
            self._new.discard(name)
            raise SqsError("QueueDoesNotExist", "The specified queue does not exist.")
        elif action == "ChangeMessageVisibility":
            since = self._received_at.get(self._message_ids.get(request["ReceiptHandle"]), now)
            if now + request["VisibilityTimeout"] > since + MAX_HIDDEN_SECONDS:
                raise SqsError(
                    "InvalidParameterValue",
                    f"Value {request['VisibilityTimeout']} for parameter VisibilityTimeout is "
                    "invalid. Reason: Total VisibilityTimeout for the message is beyond the limit "
                    "[43200 seconds]",
                )

    def record(self, action, request, reply):
        """Note what a call that has succeeded has changed."""
        if action == "CreateQueue":
            self._new.add(_queue_name(request))
        elif action == "DeleteQueue":
            self._deleted_at[_queue_name(request)] = self._now()
        for message in reply.get("Messages", ()):
            self._message_ids[message["ReceiptHandle"]] = message["MessageId"]
            self._received_at.setdefault(message["MessageId"], self._now())

    def _now(self):
        return time.monotonic() + self._skipped


def _queue_name(request):
    return request.get("QueueName") or request.get("QueueUrl", "").rpartition("/")[2]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        rules, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        action, request = self.headers["X-Amz-Target"].rpartition(".")[2], json.loads(body)
        rules.region = re.search(r"/([^/]+)/sqs/aws4_request", self.headers["Authorization"])[1]
        try:
            rules.check(action, request)
        except SqsError as refusal:
            code, text = refusal.args
            content = json.dumps({"__type": code, "message": text}).encode()
            self._reply(400, f"{_LEGACY_CODES.get(code, code)};Sender", content)
            return
        upstream = http.client.HTTPConnection("127.0.0.1", rules.upstream_port)
        upstream.request("POST", self.path, body, dict(self.headers))
        response = upstream.getresponse()
        content = response.read()
        upstream.close()
        if response.status == 200:
            rules.record(action, request, json.loads(content))
        self._reply(response.status, response.getheader("x-amzn-query-error"), content)

    def _reply(self, status, error, content):
        self.send_response_only(status)
        self.send_header("Content-Type", "application/x-amz-json-1.0")
        self.send_header("Content-Length", str(len(content)))
        self.send_header("Connection", "close")
        if error:
            self.send_header("x-amzn-query-error", error)
        self.end_headers()
        self.wfile.write(content)
