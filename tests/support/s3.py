"""A real S3 server on loopback: SeaweedFS, from `make deploy-tools`."""

import json
import subprocess
import uuid

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from tests.support.programs import ROOT, free_port, missing, wait_until

KEY, SECRET, REGION = "dummy-key", "dummy-secret", "us-east-1"


class S3Server:
    """It keeps its objects and its address when it is stopped and started again."""

    def __init__(self, folder):
        program = ROOT / ".tools" / "deploy" / "bin" / "weed"
        if not program.exists():
            missing("SeaweedFS is not installed: run `make deploy-tools`")
        self._folder = folder
        credentials = [{"accessKey": KEY, "secretKey": SECRET}]
        identity = {"name": "tests", "credentials": credentials, "actions": ["Admin"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        ports = {
            f"{part}.port{kind}": free_port()
            for part in ("master", "volume", "filer", "s3")
            for kind in ("", ".grpc")
        }
        self.endpoint = f"http://127.0.0.1:{ports['s3.port']}"
        self._command = [
            *(program, "server", "-s3", f"-dir={folder}", f"-s3.config={folder / 's3.json'}"),
            *("-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3.port.iceberg=0"),
            *("-master.telemetry=false", "-master.peers=none"),
            *("-master.volumeSizeLimitMB=256", "-volume.max=200"),
            *(f"-{name}={port}" for name, port in ports.items()),
        ]
        self.environment = {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_REGION": REGION,
            "AWS_ALLOW_HTTP": "true",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        self.client = boto3.client(
            "s3",
            endpoint_url=self.endpoint,
            aws_access_key_id=KEY,
            aws_secret_access_key=SECRET,
            region_name=REGION,
            config=Config(retries={"total_max_attempts": 1}),
        )

    def start(self):
        with (self._folder / "server.log").open("a") as log:
            self.process = subprocess.Popen(self._command, stdout=log, stderr=log, cwd=self._folder)
        wait_until(self._takes_writes, 120)

    def _takes_writes(self):
        assert self.process.poll() is None, (self._folder / "server.log").read_text()
        try:
            if not self.client.list_buckets().get("Buckets"):
                self.client.create_bucket(Bucket="lakes")
            self.client.put_object(Bucket="lakes", Key="probe", Body=b"x" * 4096)
        except (BotoCoreError, ClientError):
            return False
        return True

    def new_lake(self):
        return f"s3://lakes/{uuid.uuid4().hex}"

    def stop(self):
        self.process.kill()
        self.process.wait()
