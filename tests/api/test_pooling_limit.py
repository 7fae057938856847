from tests.checkpoints import write_tiny
from tests.servers import serve


def test_mean_pooling_has_a_limit_for_each_prompt(tmp_path):
    folder = write_tiny("llama", tmp_path, hidden_size=1024, num_hidden_layers=1, max_position_embeddings=2**17)
    with serve(folder) as server:
        status, refusal = server.call("/v1/embeddings", {"input": [[1], [1] * 65537], "pooling": "mean"})
        assert status == 400 and "limit of 65536 for mean pooling" in str(refusal)
        assert len(server.ok("/v1/embeddings", {"input": [[1] * 300] * 28, "pooling": "mean"})["data"]) == 28
