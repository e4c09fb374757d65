"""Where this lab keeps artifacts and runs jobs. Nothing here is part of any key."""

from marin_dagster import ComputeResource, Profile, StoreResource

RESOURCES = {
    # With no url, the store is $MARIN_PREFIX, else ./store. It may be s3://bucket/prefix or gs://bucket/prefix.
    "store": StoreResource(),
    # A step chooses one with compute="gpu". "default" and "cpu" are built in.
    "compute": ComputeResource(profiles={"gpu": Profile(accelerator="gpu")}),
}
