# Both papers on RN50. params.yaml is this recipe, so nothing changes.
{}
