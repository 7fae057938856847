"""SGLang's flags that Baton has no option for, and what becomes of each.

An entry is `--flag` for a switch, `--flag=` for any one value, `--flag=...` for any number, or `--flag=REGEX` for
some values of it. The first entry that matches decides.
"""

from typing import NamedTuple


class FlagTable(NamedTuple):
    renamed: dict[str, str]  # Baton's words for an entry; a final `=` keeps the values
    refused: dict[str, str]  # entries that would change an answer or admit other callers, by the nearest alternative
    ignored: dict[str, str]  # entries by the reason why they have no effect

    def __or__(self, other: "FlagTable") -> "FlagTable":
        return FlagTable(*(ours | theirs for ours, theirs in zip(self, other, strict=True)))


_QUANTIZED = "awq|awq_marlin|gptq|gptq_marlin|marlin|moe_wna16|gguf|compressed-tensors|fp8|w8a8_fp8|w8a8_int8|mxfp4"

COMMON = FlagTable(
    renamed={
        "--log-level=(?i:warn|warning)": "--log-level=warning",
        "--log-level=(?i:error|critical|fatal)": "--log-level=error",
        "--log-level=INFO": "--log-level=info",
        "--log-level=DEBUG": "--log-level=debug",
        "--json-log": "--log-format=json",
        "--log-requests-format=": "--log-format=",
    },
    refused={},
    ignored={
        "logs go to standard error, at --log-level": """
            --log-dir= --log-level-http= --log-requests-target=... --uvicorn-access-log-exclude-prefixes=...
            --crash-dump-folder= --decode-log-interval= --show-time-cost --enable-request-time-stats-logging""",
        "Baton exports no traces or events; /metrics and the dashboard show where time goes": """
            --enable-trace --otlp-traces-endpoint= --kv-events-config=""",
    },
)

WORKER = FlagTable(
    renamed={
        "--speculative-algo=": "--speculative-algorithm=",
        "--speculative-draft-model=": "--speculative-draft-model-path=",
        "--speculative-algorithm=EAGLE": "--speculative-algorithm=NEXTN",  # without a draft model, it means the head
        "--nccl-init-addr=": "--dist-init-addr=",
        "--cuda-graph-max-bs-decode=": "--cuda-graph-max-bs=",
        "--smg-grpc-mode": "--grpc-mode",
        "--attention-backend=torch_native": "--attention-backend=torch",
        "--disaggregation-transfer-backend=mooncake_tcp": (
            "--disaggregation-transfer-backend=mooncake --disaggregation-ib-device=none"
        ),
        f"--quantization={_QUANTIZED}": "--stored-quantization=",
        "--hicache-size=0": "",  # SGLang's way to leave it unset
    },
    refused={
        "pass NEXTN for the model's own draft head, or a small model as --speculative-draft-model-path": """
            --speculative-algorithm=EAGLE3|DFLASH --speculative-token-map=""",
        "Baton accepts only drafts that equal the model's own token, so leave it out": r"""
            --speculative-accept-threshold-single=0?\.\d+ --speculative-accept-threshold-acc=0?\.\d+""",
        "pass --quantization int8 or int4, or serve a GGUF, AWQ, GPTQ or FP8 checkpoint": """
            --torchao-config= --quantization=(?!int[48]$).* --load-format=bitsandbytes""",
        "pass --kv-cache-dtype int8, which is as small as FP8": """
            --kv-cache-dtype=.*fp[48].* --prefill-kv-cache-dequant-dtype= --quantization-param-path=""",
        "serve a safetensors or GGUF checkpoint": """
            --load-format=pt|npcache|sharded_state|remote.*|flash_rl|private --model-loader-extra-config=""",
        "pass --device cpu or cuda": "--device=xpu|hpu|npu|musa|mps",
        "pass --disaggregation-transfer-backend auto, mooncake or nixl": """
            --disaggregation-transfer-backend=ascend|mori|fake""",
        "pass --hicache-storage-backend file, redis or mooncake, with --hicache-storage-path": """
            --hicache-storage-backend=(?!(file|redis|mooncake)$).* --hicache-storage-backend-extra-config=
            --enable-lmcache""",
        "choose a smaller model, or --quantization int4": "--cpu-offload-gb=(?!0$).*",
        "choose the GPUs with CUDA_VISIBLE_DEVICES": "--gpu-id-step=(?!1$).*",
        "change config.json in a copy of the model's folder": r"""
            --json-model-override-args=(?!\{\s*("(is_matryoshka|matryoshka_dimensions)":[^"]*)*\}$).*
            --mm-process-config=""",
        "pass the template as a file, with --chat-template": "--hf-chat-template-name=",
        "leave it out, since suffix uses the model's own fill-in-the-middle tokens": "--completion-template=",
        "send chat_template_kwargs with each request": "--default-chat-template-kwargs=",
        "send sampling fields with each request, or change the model's generation_config.json": """
            --preferred-sampling-params= --sampling-defaults=openai""",
        "shorten the prompt, or send truncate_prompt_tokens for embeddings": "--allow-auto-truncate",
        "describe the spacing with a regex or a grammar in the request": """
            --constrained-json-whitespace-pattern= --constrained-json-disable-any-whitespace""",
        "Baton has no backend for web search or Python, so give the router an --mcp-config-path": "--tool-server=",
        "send stream_options.include_usage with each request": "--stream-response-default-include-usage",
        "each event of /generate has the answer so far; /v1/completions sends only what is new": """
            --incremental-streaming-output --stream-output""",
        "higher priorities go first, so negate them": "--schedule-low-priority-values-first",
        "send weight_version with an update of the weights": "--weight-version=(?!default$).*",
        "pass a key that has no password, in a file that only Baton's user reads": "--ssl-keyfile-password=",
        "have the proxy remove the prefix": "--fastapi-root-path=",
        "pass --grpc-mode, which serves gRPC on --port": "--grpc-port=",
    },
    ignored={
        "Baton always does this": """
            --enable-metrics --enable-metrics-for-all-schedulers --enable-cache-report --enable-lora
            --enable-lora-overlap-loading --enable-tokenizer-batch-encode --enable-multimodal --enable-mixed-chunk
            --enable-return-hidden-states --enable-memory-saver --enable-priority-scheduling --sleep-on-idle
            --disaggregation-decode-enable-radix-cache --skip-server-warmup --sampling-defaults= --cpu-offload-gb=
            --gpu-id-step= --weight-version= --speculative-accept-threshold-single=
            --speculative-accept-threshold-acc= --abort-on-priority-when-disabled""",
        "answers never depend on the batch on the cpu backend, and on a GPU they may": """
            --enable-deterministic-inference""",
        "Baton has its own code for each model, and never runs a checkpoint's": "--trust-remote-code --model-impl=",
        "a request with a custom_logit_processor is refused": "--enable-custom-logit-processor",
        "any embedding model takes `dimensions`": "--json-model-override-args=",
        "Baton always loads one fast tokenizer, and takes token ids too": """
            --tokenizer-mode= --tokenizer-backend= --tokenizer-worker-num= --detokenizer-worker-num=
            --skip-tokenizer-init --enable-dynamic-batch-tokenizer""",
        "Baton has one loader for safetensors": "--load-format=fastsafetensors|runai_streamer|layered",
        "Baton chooses its own kernels for the device": """
            --attention-backend=(?!(torch|triton)$).* --prefill-attention-backend= --decode-attention-backend=
            --dsa-prefill-backend= --dsa-decode-backend= --nsa-prefill-backend= --nsa-decode-backend=
            --mm-attention-backend= --sampling-backend= --lora-backend= --moe-runner-backend= --enable-torch-compile
            --torch-compile-max-bs= --enable-fp32-lm-head --cuda-graph-bs=... --disable-cuda-graph-padding
            --disable-piecewise-cuda-graph --disable-prefill-cuda-graph --keep-mm-feature-on-device --warmups=""",
        "grammars always run in llguidance": "--grammar-backend=",
        "Baton's ranks exchange data in one way for each device": """
            --moe-a2a-backend= --deepep-mode= --enable-deepep-moe --enable-ep-moe --enable-eplb --enable-dp-lm-head
            --enable-two-batch-overlap --enable-p2p-check --disable-custom-all-reduce --enable-nccl-nvls
            --enable-symm-mem --nccl-port= --dist-timeout=""",
        "Baton sizes each step by its time; --slo and --chunked-prefill-size steer that": """
            --max-prefill-tokens= --prefill-max-requests= --enable-dynamic-chunking --schedule-conservativeness=
            --num-continuous-decode-steps= --scheduler-recv-interval= --num-reserved-decode-tokens=
            --disaggregation-decode-polling-interval= --priority-scheduling-preemption-threshold=""",
        "requests are admitted by priority and then in order; lpm and fcfs are the other policies": """
            --schedule-policy=random|dfs-weight|lof|routing-key""",
        "a request goes to the least busy replica": "--load-balance-method= --prefill-round-robin-balance",
        "workers learn each other's layout": """
            --disaggregation-decode-tp= --disaggregation-decode-dp= --disaggregation-prefill-pp=""",
        "the cache has one layout, and evicts the least recently used page": """
            --hicache-io-backend= --hicache-mem-layout= --radix-eviction-policy=""",
        "--max-mamba-cache-size sets the number of states": "--mamba-full-memory-ratio=",
        "adapters of any rank and modules load, and stay until they are unloaded": """
            --max-lora-rank= --lora-target-modules=... --max-loaded-loras= --lora-eviction-policy=""",
        "drafts form one chain, whose length is tuned as the worker runs": """
            --speculative-eagle-topk= --speculative-ngram-max-match-window-size=
            --speculative-ngram-min-match-window-size= --speculative-ngram-max-bfs-breadth=
            --speculative-ngram-min-bfs-breadth= --speculative-ngram-max-trie-depth=""",
        "every token is sent as it is made": "--stream-interval=",
        "the set of metrics and their buckets are fixed": """
            --enable-mfu-metrics --collect-tokens-histogram --extra-metric-labels= --bucket-time-to-first-token=...
            --bucket-inter-token-latency=... --bucket-e2e-request-latency=... --prompt-tokens-buckets=...
            --generation-tokens-buckets=...""",
        "--watchdog-timeout is the only watchdog": "--soft-watchdog-timeout=",
        "Baton's own limits bound a request's images": "--limit-mm-data-per-request=",
        "Baton speaks HTTP/1.1, and reads its certificate once": "--enable-http2 --enable-ssl-refresh",
    },
)

ROUTER = FlagTable(
    renamed={
        "--tls-cert-path=": "--ssl-certfile=",
        "--tls-key-path=": "--ssl-keyfile=",
        "--cors-allowed-origins=...": "--allowed-origins=",
        "--shutdown-grace-period-secs=": "--drain-timeout=",
        "--disable-retries": "--retry-max-retries=0",
    },
    refused={
        "start the workers without --grpc-mode and give http:// URLs, or keep SGLang's router": """
            --worker-urls=grpc://.* --prefill=grpc://.* --decode=grpc://.*""",
        "name the workers, as a headless service's pods, or add them with POST /workers": """
            --service-discovery --selector=... --prefill-selector=... --decode-selector=...
            --service-discovery-port= --service-discovery-namespace= --bootstrap-port-annotation=""",
        "this router serves one model; for several, keep SGLang's router": "--enable-igw",
        "stored responses live in the router's memory; pass --history-backend memory": """
            --history-backend=(?!memory$).* --redis-url= --redis-pool-max= --redis-retention-days=
            --postgres-db-url= --postgres-pool-max=""",
    },
    ignored={
        "the router splits requests whenever it has workers of both roles": "--pd-disaggregation --mini-lb",
        "Baton's router always does this": "--history-backend=",
        "the policy is cache_aware; round_robin, random and power_of_two are the others": " ".join(
            f"--{role}policy=bucket|manual|consistent_hashing|prefix_hash|least_load"
            for role in ("", "prefill-", "decode-")
        ),
        "the router tracks as many prefixes as each worker holds": """
            --eviction-interval= --eviction-interval-secs= --max-tree-size= --bucket-adjust-interval-secs=
            --max-idle-secs= --assignment-mode=""",
        "each worker chooses its own replica": "--dp-aware",
        "the router checks each worker every second, and retries at once on another": """
            --health-check-interval-secs= --health-check-endpoint= --health-failure-threshold=
            --health-success-threshold= --disable-health-check --worker-startup-timeout-secs=
            --worker-startup-check-interval= --cb-failure-threshold= --cb-success-threshold=
            --cb-timeout-duration-secs= --cb-window-duration-secs= --disable-circuit-breaker
            --retry-initial-backoff-ms= --retry-max-backoff-ms= --retry-backoff-multiplier= --retry-jitter-factor=""",
        "requests queue on the workers, up to their --max-queued-requests": """
            --max-concurrent-requests= --queue-size= --queue-timeout-secs= --rate-limit-tokens-per-second=""",
        "the limits on bodies and connections are fixed": """
            --max-payload-size= --pool-idle-timeout-secs= --connect-timeout-secs= --pool-max-idle-per-host=
            --tcp-keepalive-secs=""",
        "a request's id comes from X-Request-ID": "--request-id-headers=...",
        "the router's histograms have fixed buckets": "--prometheus-duration-buckets=...",
        "the router has no plug-ins": "--enable-wasm",
        "the router does not tokenize": """
            --tokenizer-cache-enable-l0 --tokenizer-cache-enable-l1 --tokenizer-cache-l0-max-entries=
            --tokenizer-cache-l1-max-memory=""",
    },
)

# For a router alone. Under `up` these are the workers' own flags.
WITHOUT_WORKERS = FlagTable(
    renamed={},
    refused={"this router is for Baton's workers; for others, keep SGLang's router": "--backend=(?!sglang$).*"},
    ignored={
        "Baton's workers speak SGLang's API": "--backend=",
        "the workers tokenize and parse, by their own flags": """
            --model-path= --tokenizer-path= --chat-template= --reasoning-parser= --tool-call-parser=""",
    },
)
SUPERVISED = FlagTable(
    renamed={},
    refused={
        "`baton up` starts its workers without TLS, so use `baton serve` and `baton route`": """
            --client-cert-path= --client-key-path= --ca-cert-path=... --ca-cert-paths=..."""
    },
    ignored={"the router speaks HTTP to its own workers": "--grpc-mode"},
)
