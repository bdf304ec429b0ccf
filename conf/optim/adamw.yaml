# The recipe's AdamW. Its values are those of config.yaml.
algorithm: adamw
