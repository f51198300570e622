"""Reports: a static page that measures one shot's output, and an index of many shots."""
