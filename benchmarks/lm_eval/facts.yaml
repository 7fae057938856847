task: baton_facts
dataset_path: json
dataset_kwargs:
  data_files:
    test: benchmarks/lm_eval/facts.jsonl
test_split: test
output_type: multiple_choice
doc_to_text: "Question: {{question}}\nAnswer:"
doc_to_choice: choices
doc_to_target: answer
metric_list:
  - metric: acc
