# 0.9M parameters: the default, sized for two CPU cores. Its values are those of config.yaml.
{}
