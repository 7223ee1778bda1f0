"""Request execution: the queue, job records, the object store and both workers."""
