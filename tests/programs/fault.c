/* Writes through a pointer that is nearly null. */
int main(void)
{
	int *volatile pointer = (int *)0x48;
	*pointer = 1;
}
